"""`fg.guide` beside the stock pipelines."""

import pytest
import torch

import fastguide as fg
from benchmarks.measure import DEVICE

pytest.importorskip("diffusers")
from tests import tiny

STEPS = 8
CASES = [(family, count) for family in tiny.FAMILIES[:-1] for count in (2, 20)] + [("sd3, 9M", 2)]


@pytest.mark.parametrize("candidate", ["fastguide", "diffusers"])
@pytest.mark.parametrize("work", ["guide, constant", "guide, half the steps"])
@pytest.mark.parametrize(("model", "count"), CASES)
def test_guide(model, count, work, candidate, measure):
    """On the tiny models the time is nearly all overhead. On the last one it is nearly all the transformer."""
    family, options = model.split(",")[0], {"num_inference_steps": STEPS}
    options["prompts"] = ["a red cat", "a blue dog on the moon"] * (count // 2)
    pipe = tiny.pipeline(family)
    if model != family:
        sizes = {"num_layers": 4, "attention_head_dim": 64, "num_attention_heads": 4, "caption_projection_dim": 256}
        pipe.transformer = type(pipe.transformer).from_config(dict(pipe.transformer.config) | sizes).eval()
        options |= {"height": 128, "width": 128}
    pipe.to(DEVICE)
    with fg.guide(pipe, omega=3.0, record=True) as report:
        result = tiny.call(pipe, **options)
    omega = fg.Interval(3.0, report.times[2], report.times[5]) if "half" in work else 3.0

    def stock():
        return tiny.call(pipe, **options, **tiny.stock_scale(family, 3.0))

    def ours():
        with fg.guide(pipe, omega=omega):
            return tiny.call(pipe, **options)

    torch.testing.assert_close(result, stock(), atol=1e-3, rtol=1e-3)
    call = ours if candidate == "fastguide" else stock
    measure(call, work=work, case=f"{model}, {count} prompts", candidate=candidate)
