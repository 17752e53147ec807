"""Training's view of a pipeline must be the pipeline: the same prompts, velocities, weights and pixels."""

import numpy as np
import pytest
import torch

import fastguide as fg
from fastguide.schedules import ConvSchedule
from tests.reference import random_schedule

d = pytest.importorskip("diffusers")
from fastguide.data.cache import EncodingCache  # noqa: E402
from fastguide.data.samples import Source  # noqa: E402
from fastguide.data.split import split  # noqa: E402
from fastguide.families import pack  # noqa: E402
from fastguide.sampling.euler import time_grid  # noqa: E402
from fastguide.sampling.flow import Flow  # noqa: E402
from fastguide.workflows.backbone import Backbone  # noqa: E402
from tests import tiny  # noqa: E402
from tests.pipelines.zoo import count_samples  # noqa: E402

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", tiny.IMAGE_FAMILIES)
def test_sampling_from_the_cache_equals_the_guided_pipeline(family, tmp_path):
    pipe, schedule = tiny.pipeline(family), random_schedule(16).cpu()
    if family == "sana":
        pipe.scheduler = d.FlowMatchEulerDiscreteScheduler()
    backbone = Backbone(pipe, CPU, tiny.SIZE)
    cache = EncodingCache(tmp_path, "images", "text", backbone.text_length)
    source = Source(tiny.write_dataset(tmp_path / "data", 2))
    dataset, _ = cache.fill(source, split(source, 2, 0), backbone)
    latents, cond = torch.utils.data.default_collate([dataset[0], dataset[1]])

    noise = torch.randn_like(latents)
    with fg.guide(pipe, omega=schedule, record=True) as report:
        start = pack(noise) if family in ("flux", "qwen") else noise
        expected = tiny.call(pipe, cache.captions(cond["caption"]), latents=start, output_type="pt")
    options = {"negative": cache.negative("blurry", backbone), "steps": [*report.times, 1.0]} | backbone.flow_options()
    samples, weights = fg.sample(backbone.velocity, noise, cond, omega=schedule, return_omega=True, **options)
    torch.testing.assert_close(weights, torch.stack(report.weights), atol=1e-4, rtol=0)
    torch.testing.assert_close(backbone.decode(samples), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", ["not", "wrapped", "in place", "its forward"])
def test_a_compiled_denoiser_meets_two_batch_sizes_in_training(how):
    backbone = Backbone(pipe := tiny.pipeline("sd3"), CPU, tiny.SIZE)
    model, sizes = pipe.transformer, count_samples(pipe.transformer)
    if how == "wrapped":
        pipe.transformer = torch.compile(model, backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    elif how == "its forward":
        model.forward = torch.compile(model.forward, backend="eager")
    cond = backbone.encode_prompts(["a cat", "a dog"])
    options = {"negative": {name: value[0] for name, value in cond.items()}, "omega": torch.tensor([0.0, 2.0])}
    with torch.compiler.set_stance("force_eager"):
        fg.sample(backbone.velocity, torch.randn(2, 16, 8, 8), cond, steps=1, **options)
    assert sizes == [3 if how == "not" else 4]


@pytest.mark.parametrize("family", tiny.IMAGE_FAMILIES)
def test_encoding_undoes_the_normalisation_that_decoding_applies(family):
    backbone = Backbone(tiny.pipeline(family), CPU, tiny.SIZE)
    images, vae = torch.rand(2, 3, tiny.SIZE, tiny.SIZE), backbone.pipe.vae
    round_trip = vae((2 * images - 1)[:, :, None] if family == "qwen" else 2 * images - 1).sample.view_as(images)
    torch.testing.assert_close(backbone.decode(backbone.encode_images(images)), (round_trip / 2 + 0.5).clamp(0, 1))


def test_the_shift_is_the_pipelines_own():
    pipe = tiny.pipeline("flux")
    tiny.call(pipe)
    np.testing.assert_allclose(time_grid(4, Backbone(pipe, CPU).shift()), 1 - pipe.scheduler.sigmas, atol=1e-6)


def test_training_differentiates_through_qwens_renormalisation():
    flow = Flow(None, None, **Backbone(tiny.pipeline("qwen"), CPU, tiny.SIZE).flow_options())
    cond, uncond, omega = torch.randn(2, 4, 8, 8), torch.randn(2, 4, 8, 8), torch.tensor([0.5, 3.0])
    difference = (flow.adjusted(cond, uncond, omega + 0.01) - flow.adjusted(cond, uncond, omega - 0.01)) / 0.02
    torch.testing.assert_close(flow.direction(cond, uncond, lambda: omega), difference, atol=1e-3, rtol=0)


def test_a_convolutional_schedule_reads_packed_latents():
    schedule, x, times = ConvSchedule(3, (4, 8, 6)), torch.randn(2, 4, 8, 6), torch.rand(2)
    schedule.head().normal_()
    torch.testing.assert_close(*(schedule(latents, times, times, torch.ones(2, 3)) for latents in (x, pack(x))))
