import json
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

import fastguide as fg
from tests.cli.two_processes import launch


def command(folders, out, family="flux", *more):
    quick = ["--resolution", 32, "--steps", 4, "--batch-size", 4, "--sampling-steps", 3, "--checkpoint-every", 2]
    own = ["--objective", "gan", "--reward", f"{folders / 'own.py'}:redness", "--features", "latents"]
    places = [folders / family, folders / "data", "--out", out, "--cache", folders / "cache"]
    own += ["--judge", "none"]
    return ["train", *places, *quick, *own, *more]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sd3", ["--objective", "rollout", "--probe-size", 4, "--reward", "auto", "--features", "auto"]),
        ("flux", ["--generator", "conv"]),
        ("qwen", ["--objective", "gan"]),
        ("qwen", ["--objective", "rollout", "--probe-size", 4]),
        ("z-image", ["--objective", "mmd-sc", "--no-sees-state"]),
        ("sana", ["--objective", "mmd-mc", "--particles", 2]),
    ],
)
def test_train_then_sample(family, options, folders, run, tmp_path):
    judge = ["--judge", folders / "judge"] if family in ("sd3", "flux") else []
    output = run(*command(folders, tmp_path / "run", family, *options, *judge)).stdout
    assert ("constant 6.5" if judge else "NOT compared") in output
    provenance = fg.load_schedule(tmp_path / "run").provenance
    assert provenance.negative_prompt.startswith("blurred, blurry")
    assert provenance.backbone["class"].endswith("Transformer2DModel")
    assert len(list((tmp_path / "run/pictures").glob("*.png"))) == 4

    options = ["--prompt", "a red cat", "--resolution", 32, "--steps", 3]
    run("sample", folders / family, "--schedule", tmp_path / "run", "--out", tmp_path / "s", *options)
    assert {path.name for path in (tmp_path / "s").iterdir()} == {"00000-a-red-cat.png", "metadata.jsonl", "omega.png"}


def test_the_real_clip_reward_and_a_tracker(folders, run, tmp_path):
    options = ["--reward", "clip", "--steps", 1, "--batch-size", 2, "--held-out", 0, "--tracker", "tensorboard"]
    assert "NOT compared" in run(*command(folders, tmp_path, "flux", *options)).stdout
    assert 0.1 < json.loads((tmp_path / "metrics.jsonl").read_text())["reward"] < 0.4  # a plain cosine
    assert list(tmp_path.glob("fastguide/events.out.tfevents.*"))


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(folders, run, tmp_path):
    arguments = {
        name: command(folders, tmp_path / name, "flux", "--steps", 16, "--checkpoint-every", 3) for name in "ab"
    }
    process = subprocess.Popen(
        [sys.executable, "-m", "fastguide", *map(str, arguments["a"])], stderr=subprocess.DEVNULL
    )
    log = tmp_path / "a/metrics.jsonl"
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 6):
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert "already holds a run" in run(*arguments["a"], fails=True).stderr
    run(*arguments["a"], "--resume")
    run(*arguments["b"])
    assert torch.equal(fg.load_schedule(tmp_path / "a").weights, fg.load_schedule(tmp_path / "b").weights)
    assert log.read_text() == (tmp_path / "b/metrics.jsonl").read_text()


@pytest.mark.parametrize("objective", ["gan", "rollout"])
def test_two_processes_see_different_data_and_end_with_equal_weights(objective, folders, tmp_path):
    defaults = ["--probe-size", 8, "--reward", "auto", "--features", "auto", "--judge", folders / "judge"]
    options = ["--cache", tmp_path / "cache", "--objective", objective, *(defaults if objective == "rollout" else [])]
    launch(tmp_path, *command(folders, tmp_path / "run", "flux", *options))
    first, second = (safetensors.torch.load_file(tmp_path / f"rank{rank}.safetensors") for rank in range(2))
    assert not torch.equal(first.pop("latents"), second.pop("latents"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert fg.load_schedule(tmp_path / "run").provenance.training["processes"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--lr", -1], "lr must lie in"),
        (["--objective", "mmd-sc", "--critic-lr", 1], "no setting critic_lr"),
        (["--reward", "redness"], "module:function"),
        (["--resolution", 30], "multiple of 8"),
        (["--reward", "clip", "--clip", "ViT-B-32:nowhere"], "neither a file nor"),
        (["--judge", "/proc/nowhere"], "cannot load the weights of /proc/nowhere"),
        (["--out", "/proc/nowhere"], "cannot write to /proc/nowhere"),
    ],
)
def test_refusals_are_one_line(change, message, folders, run, tmp_path):
    assert message in run(*command(folders, tmp_path, "flux", *change), fails=True).stderr.splitlines()[-1]
    assert not (tmp_path / "checkpoint.safetensors").exists()


@pytest.mark.parametrize(
    ("result", "message"), [("images.sum()", "reward returned shape ()"), ("images[:, 0, 0, 0] / 0", "NaN or infinity")]
)
def test_a_bad_reward_is_refused_before_anything_is_encoded(result, message, folders, run, tmp_path):
    (tmp_path / "bad.py").write_text(f"def reward(images, captions):\n    return {result}\n")
    options = ["--reward", f"{tmp_path / 'bad.py'}:reward", "--cache", tmp_path / "cache"]
    assert message in run(*command(folders, tmp_path / "run", "flux", *options), fails=True).stderr.splitlines()[-1]
    assert not list((tmp_path / "cache").iterdir())


def test_a_second_run_is_refused_while_the_first_loads_and_ctrl_c_is_one_line(folders, run, tmp_path, monkeypatch):
    refusals = []

    def load(*arguments, **options):
        monkeypatch.undo()
        refusals.append(run(*command(folders, tmp_path), fails=True).stderr)
        raise KeyboardInterrupt

    monkeypatch.setattr("fastguide.workflows.loading.load_pipeline", load)
    assert run(*command(folders, tmp_path), fails=True).stderr == "Error: interrupted\n"
    assert "another run is using" in refusals[0]
