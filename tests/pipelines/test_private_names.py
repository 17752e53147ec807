"""The private names of diffusers and cache-dit that we use. Most are read with a default, which hides a rename."""

import inspect

import pytest
import torch

d = pytest.importorskip("diffusers")
from tests.pipelines import zoo  # noqa: E402


def test_of_a_pipeline():
    case = zoo.case("SDXL")
    case(guidance_scale=3.5, num_inference_steps=10, denoising_end=0.5)
    assert {name: vars(case.pipe)[name] for name in ("_guidance_scale", "_num_timesteps", "_interrupt")} == {
        "_guidance_scale": 3.5,
        "_num_timesteps": 5,
        "_interrupt": False,
    }
    case.pipe._guidance_scale, case.pipe._interrupt = 1.0, True
    assert (case.pipe.guidance_scale, case.pipe.do_classifier_free_guidance, case.pipe.interrupt) == (1.0, False, True)


def test_of_the_flow_scheduler():
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(sigmas=[1.0, 0.75, 0.25])
    scheduler._step_index = 1
    output = scheduler.step(torch.ones(1), scheduler.timesteps[1], torch.zeros(1))
    assert (float(output.prev_sample), scheduler.step_index) == (-0.5, 2)
    assert type(output) is inspect.getmodule(scheduler).FlowMatchEulerDiscreteSchedulerOutput


def test_of_a_guider():
    guider = d.guiders.ClassifierFreeGuidance()
    guider._is_cfg_enabled = lambda: False
    assert guider.num_conditions == 1


def test_of_diffusers_caches():
    model = zoo.case("Flux").pipe.transformer
    model.enable_cache(d.FirstBlockCacheConfig())
    hooks = vars(model.transformer_blocks[0])["_diffusers_hook"].hooks.values()
    assert model.is_cache_enabled
    assert any(hook._is_stateful for hook in hooks)
    model._reset_stateful_cache()


def test_of_cache_dit():
    cache_dit, pipe = pytest.importorskip("cache_dit"), zoo.case("Flux").pipe
    pipe.__class__ = type("FluxPipeline", (type(pipe),), {})  # cache-dit rewrites the class
    cache_dit.enable_cache(pipe, cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1, enable_separate_cfg=True))
    assert pipe.transformer._is_cached
    assert pipe.transformer._context_kwargs["cache_config"].enable_separate_cfg


def test_of_what_the_families_call():
    assert d.FluxPipeline._prepare_latent_image_ids(1, 2, 3, "cpu", torch.float32).shape == (6, 3)
