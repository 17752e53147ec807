"""`fastguide calibrate`, and its plan in `sample` and `eval`."""

import json
import re

import numpy as np
import pytest

import fastguide as fg
from fastguide.workflows.calibration_prompts import PROMPTS

Image = pytest.importorskip("PIL.Image")
STEPS = ("--steps", 8)


def test_it_needs_only_a_model_and_its_plan_serves_sample(folders, run, tmp_path):
    model, out = folders / "flux", tmp_path / "plan"
    output = run("calibrate", model, *STEPS, "--batch-size", 8, "--out", out).output
    shares = dict(re.findall(r"\| (\w.*?) +\| +(\d+)%", output))
    assert [shares[name] for name in ("stock", "plan at speed 2", "4 steps", "plan at speed 4")] == [
        "100",
        "50",
        "50",
        "25",
    ]
    assert (out / "trial.png").read_bytes().startswith(b"\x89PNG")
    # Flux's own call is not guided, and that of `sample` is.
    assert [(r.samples, r.course.weights.max()) for r in fg.load_plan(out).recordings] == [(8, 0), (8, 4)]

    def sampled(name, *options):
        run("sample", model, "--prompt", "a red cat", "--out", tmp_path / name, *options)
        return np.array(Image.open(tmp_path / name / "00000-a-red-cat.png"), float)

    stock, ours, fewer = sampled("a", *STEPS), sampled("b", *STEPS, "--plan", out), sampled("c", "--steps", 4)
    assert 0 < np.abs(ours - stock).mean() < np.abs(fewer - stock).mean()
    assert json.loads((tmp_path / "b/metadata.jsonl").read_text())["speed"] == 2
    for options, message in [(("--speed", 2), "give --plan"), (("--plan", out), "another backbone")]:
        arguments = "--prompt", "a cat", "--out", tmp_path / message, *options
        assert message in run("sample", folders / "sd3", *arguments, fails=True).output


def test_a_video_model_with_prompts_of_the_users(run, tmp_path):
    from tests import tiny

    tiny.pipeline("wan").save_pretrained(tmp_path / "wan")
    (tmp_path / "prompts.txt").write_text("a red cat\na blue dog\n")
    options = "--steps", 4, "--batch-size", 8, "--resolution", 16, "--max-sequence-length", 4
    run("calibrate", tmp_path / "wan", "--prompts", tmp_path / "prompts.txt", *options, "--out", tmp_path / "plan")
    assert fg.load_plan(tmp_path / "plan").samples == 16
    assert (tmp_path / "plan/trial.png").exists()


def test_a_file_of_the_users_is_never_replaced(run, tmp_path):
    (tmp_path / "plan.json").write_text("mine")
    assert "in the way" in run("calibrate", "nowhere", "--out", tmp_path, fails=True).output
    assert (tmp_path / "plan.json").read_text() == "mine"


@pytest.mark.parametrize("count", [0, 1, 2, 7, 20])
def test_held_out_prompts_are_never_calibrated_on(count):
    from fastguide.workflows.calibration import split_prompts

    used, held_out = split_prompts([f"prompt {i}" for i in range(count)] * 2)
    assert len(used) == 16
    assert 1 <= len(held_out) <= 4
    assert not set(used) & set(held_out)
    assert count or {*used, *held_out} == set(PROMPTS)
