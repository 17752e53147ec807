import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fastguide as fg
from fastguide.evaluation.metrics import LOADERS
from fastguide.workflows.options import ModelOptions
from fastguide.workflows.prompt_memory import remember_prompts
from tests.cli.two_processes import MEASURED, STAND_INS, launch


def test_an_image_depends_on_its_seed_and_not_on_its_batch(folders, run, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red cat\n../$x_{1$ on/the moon\n")
    common = ["sample", folders / "sd3", "--schedule", "interval:3,0.1,0.6", "--steps", 3]
    run(*common, "--prompts", tmp_path / "prompts.txt", "--images", 2, "--out", tmp_path / "all")
    run(*common, "--prompt", "../$x_{1$ on/the moon", "--seed", 3, "--out", tmp_path / "one")
    names = ["all/00002", "all/00003", "one/00000"]
    other, batched, alone = (np.asarray(Image.open(tmp_path / f"{name}-x-1-on-the-moon.png"), float) for name in names)
    assert np.abs(batched - alone).max() <= 1 < np.abs(batched - other).mean()
    assert "already holds images" in run(*common, "--prompt", "a dog", "--out", tmp_path / "one", fails=True).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--schedule", "interval:3"], "interval:OMEGA,START,STOP"),
        (["--strength", 1], "no strength dial"),
        (["--schedule", "nowhere"], "nowhere does not exist"),
    ],
)
def test_sample_refusals(options, message, folders, run, tmp_path):
    assert message in run("sample", folders / "sd3", "--prompt", "a", "--out", tmp_path, *options, fails=True).stderr


@pytest.fixture
def plain_metrics(monkeypatch):
    """Stand-ins that cost nothing. The real ones are tested in tests/evaluation. Returns the images measured."""
    for name, loader in STAND_INS.items():
        monkeypatch.setitem(LOADERS, name, loader)
    return MEASURED


def test_eval_pairs_its_schedules_and_resumes(folders, run, tmp_path, plain_metrics, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fg.Constant(7.5).save("=a|b")
    arguments = ["eval", folders / "flux", folders / "data", "--schedule", "=a|b", "--out", "out"]
    arguments += ["--samples", 12, "--steps", 4]
    assert "=a\\|b" in run(*arguments).stdout
    rows = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    assert [row["passes"] for row in rows] == [8, 4, 7, 8, 8]
    assert rows[4]["clip_difference"] == rows[4]["dinov2_difference_ci95"] == 0 < rows[4]["clip_ci95"]
    assert 0 < rows[1]["clip_difference_ci95"] < rows[1]["clip_ci95"]
    assert list(csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()))[4]["schedule"] == "'=a|b"
    assert {"grid.png", "trade-off.png", "results.md"} <= {path.name for path in (tmp_path / "out").iterdir()}

    plain_metrics.clear()
    run(*arguments)
    assert not plain_metrics
    assert json.loads((tmp_path / "out/results.json").read_text())["rows"] == rows
    run(*arguments, "--seed", 50)
    assert len(plain_metrics) == 4 * 12 * 2  # the four distinct schedules again, and not the real images


def test_eval_in_two_processes_gives_the_same_table(folders, run, tmp_path, plain_metrics):
    arguments = ["eval", folders / "flux", folders / "data", "--samples", 12, "--batch-size", 4, "--steps", 2, "--out"]
    run(*arguments, tmp_path / "one")
    launch(tmp_path, *arguments, tmp_path / "two")
    one, two = (json.loads((tmp_path / name / "results.json").read_text())["rows"] for name in ("one", "two"))
    assert [row | {"seconds": 0} for row in two] == [pytest.approx(row | {"seconds": 0}, abs=1e-5) for row in one]


@pytest.mark.parametrize("family", ["sd3", "flux", "qwen", "z-image", "sana"])
def test_remembered_prompts_are_encoded_once_and_change_no_image(family, folders):
    from fastguide.workflows.backbone import load_backbone
    from fastguide.workflows.generation import generate

    backbone, passes = load_backbone(str(folders / family), ModelOptions(resolution=32)), []
    backbone.pipe.text_encoder.register_forward_hook(lambda *_: passes.append(1))

    def images(*prompts):
        found = generate(backbone, fg.Constant(2), prompts, [0, 1], num_inference_steps=2, negative_prompt="blurry")
        return [image.tobytes() for image in found[0]]

    expected = images("a red cat", "a dog"), images("a blue cat", "a dog")
    remember_prompts(backbone.pipe)
    assert images("a red cat", "a dog") == expected[0] != expected[1]
    passes.clear()
    assert (images("a red cat", "a dog"), passes) == (expected[0], [])
    assert images("a blue cat", "a dog") == expected[1]


def test_missing_weights_fail_before_sampling(folders, run, tmp_path):
    options = ["--metrics", "aesthetic", "--aesthetic", tmp_path, "--out", tmp_path / "out"]
    assert "--aesthetic" in run("eval", "no model is loaded", folders / "data", *options, fails=True).stderr


def test_score_equals_a_plain_open_clip_loop(folders, run, tmp_path):
    import open_clip
    import torch

    from tests import tiny

    data = tiny.write_dataset(tmp_path, 5)
    model, preprocess = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
    with torch.no_grad():
        images = model.encode_image(torch.stack([preprocess(Image.open(p)) for p in sorted(data.glob("*.png"))]), True)
        texts = model.encode_text(open_clip.tokenize([p.read_text() for p in sorted(data.glob("*.txt"))]), True)
    printed = run("score", data, "--metrics", "clip", "--batch-size", 2, "--json").stdout
    assert json.loads(printed) == {"clip": pytest.approx(float((images * texts).sum(1).mean()), abs=1e-5)}
    assert "--reference" in run("score", data, "--metrics", "fid", fails=True).stderr


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fastguide", "train", "--help"]
    result = subprocess.run(command, text=True, capture_output=True, check=True)
    assert "--shared-noise" in result.stdout
    assert "click" in result.stderr
    assert " torch" not in result.stderr


def test_one_line_installs_all_that_a_command_lacks(run, monkeypatch):
    for module in ("open_clip", "scipy", "PIL"):
        monkeypatch.setitem(sys.modules, module, None)
    assert run("score", "photos", fails=True).stderr.endswith("pip install open_clip_torch pillow scipy\n")
