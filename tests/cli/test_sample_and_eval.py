import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import fastguide as fg
from fastguide.workflows.options import ModelOptions
from fastguide.workflows.prompt_memory import remember_prompts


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
        (["--strength", 1], "has no strength"),
        (["--schedule", "nowhere"], "nowhere does not exist"),
    ],
)
def test_sample_refusals(options, message, folders, run, tmp_path):
    assert message in run("sample", folders / "sd3", "--prompt", "a", "--out", tmp_path, *options, fails=True).stderr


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


@pytest.mark.parametrize("family", ["sd3", "flux", "qwen", "z-image", "sana"])
def test_equal_prompts_of_a_batch_are_encoded_once_and_change_no_latent(family):
    from tests import tiny

    pipe, prompts, rows = tiny.pipeline(family), ["a red cat", "a dog", "a red cat"], []
    expected = tiny.call(pipe, prompts, **tiny.stock_scale(family, 2.0))
    pipe.text_encoder.get_input_embeddings().register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    remember_prompts(pipe)
    torch.testing.assert_close(
        tiny.call(pipe, prompts, **tiny.stock_scale(family, 2.0)), expected, atol=1e-4, rtol=1e-4
    )
    assert rows == [2, 1]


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
