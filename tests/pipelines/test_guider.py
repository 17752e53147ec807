"""Modular pipelines: our guider against diffusers' own, and against the classic path."""

import pytest
import torch

import fastguide as fg
from tests.reference import diffusers_guider, random_dial
from tests.rounding import assert_like_stock

d = pytest.importorskip("diffusers")
from tests import tiny  # noqa: E402

BLOCKS = {
    "sd3": "StableDiffusion3AutoBlocks",
    "qwen": "QwenImageAutoBlocks",
    "z-image": "ZImageAutoBlocks",
    "wan": "WanBlocks",
}


def modular(family):
    classic = tiny.pipeline(family)
    pipe = getattr(d, BLOCKS[family])().init_pipeline()
    pipe.update_components(
        **{name: part for name, part in classic.components.items() if name in pipe.components and part}
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe, classic


def call(pipe):
    options = {"height": 32, "width": 32, "num_inference_steps": 4, "max_sequence_length": tiny.LENGTH}
    options |= {"num_frames": 5, "output": "videos"} if "Wan" in type(pipe).__name__ else {"output": "images"}
    prompts = {"prompt": ["a red cat", "a dog"], "negative_prompt": ["blurry"] * 2}
    return pipe(**prompts, generator=torch.Generator().manual_seed(0), output_type="pt", **options)


@pytest.mark.parametrize(
    ("family", "rule"),
    [
        *((family, None) for family in BLOCKS),
        ("sd3", fg.Rescale(0.7)),
        ("qwen", fg.ZeroStar()),
        ("z-image", fg.APG(0.3, 1.0)),
    ],
    ids=str,
)
def test_equals_the_stock_guider(family, rule):
    pipe, _ = modular(family)
    pipe.update_components(guider=diffusers_guider(rule or fg.Rescale(0.0), 3.0))
    stock = pipe.guider
    with fg.guide(pipe, omega=3.0, rule=rule):
        result = call(pipe)
    assert pipe.guider is stock
    assert_like_stock(result, lambda: call(pipe))


@pytest.mark.parametrize("family", BLOCKS)
def test_skips_passes_and_keeps_no_state_between_calls(family):
    pipe, _ = modular(family)
    guider = fg.Guider(pipe, omega=fg.Interval(3.0, 0.0, 0.01))
    pipe.update_components(guider=guider)
    assert torch.equal(call(pipe), call(pipe))
    assert guider.request.report.rows == 10


@pytest.mark.parametrize("family", BLOCKS)
def test_a_learned_schedule_is_the_same_in_both_kinds_of_pipeline(family):
    (pipe, classic), schedule = modular(family), random_dial(16).cpu()
    options = {"omega": schedule, "rule": fg.APG(0.3, 1.0), "record": True}
    with fg.guide(pipe, **options) as ours, fg.guide(classic, **options) as expected:
        tiny.call(classic, ["a red cat", "a dog"], generator=torch.Generator().manual_seed(0))
        call(pipe)
    assert torch.stack(ours.weights).max() > 0.1
    torch.testing.assert_close(ours.weights, expected.weights, atol=1e-3, rtol=0)
    assert pipe.transformer is classic.transformer
