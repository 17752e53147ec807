"""The workflows that the tests share."""

import functools
from typing import NamedTuple

import pytest
import torch

from tests.comfyui.networks import Fields, prompt
from tests.comfyui.real import CHECKOUT, Real
from tests.comfyui.standin import StandIn

needs_checkout = pytest.mark.skipif(CHECKOUT is None, reason="needs COMFYUI to name a checkout of ComfyUI")
CACHE = {"reuse_threshold": 0.2, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}


@functools.cache
def host():
    return Real() if CHECKOUT else StandIn()


class Result(NamedTuple):
    latents: torch.Tensor
    passes: float  # for each sample, as the network counted them


def fields(flow=True, **options):
    return host().model(Fields(flow, **options), flow)


def counted(model, node, /, **inputs):
    network = model.model.diffusion_model.network
    before, latents = network.rows, host()(node, **inputs)["samples"]
    return Result(latents, (network.rows - before) / len(latents))


def common(model, label=1, shape=(2, 4, 12, 12), **inputs):
    """The inputs that KSampler and KSamplerAdvanced share."""
    prompts = {"positive": prompt(label), "negative": prompt(None), "latent_image": {"samples": torch.zeros(shape)}}
    return {"model": model, "steps": 20, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple"} | prompts | inputs


def ksampler(model, seed=1, denoise=1.0, **inputs):
    return counted(model, "KSampler", seed=seed, denoise=denoise, **common(model, **inputs))


def split(first, second, at=8, seed=1, **inputs):
    """One run over two KSamplerAdvanced nodes."""

    def part(model, add_noise, start, end, leftover, **more):
        span = {"add_noise": add_noise, "start_at_step": start, "end_at_step": end, "noise_seed": seed}
        span["return_with_leftover_noise"] = leftover
        return counted(model, "KSamplerAdvanced", **span | common(model, **inputs | more))

    early = part(first, "enable", 0, at, "enable")
    late = part(second, "disable", at, 1000, "disable", latent_image={"samples": early.latents})
    return Result(late.latents, early.passes + late.passes)


def custom_parts(model, steps=20, sampler_name="euler", label=1):
    """A guider, a sampler and its sigmas."""
    guider = host()("CFGGuider", model=model, positive=prompt(label), negative=prompt(None), cfg=3.0)
    sigmas = host()("BasicScheduler", model=model, scheduler="simple", steps=steps, denoise=1.0)
    return {"guider": guider, "sampler": host()("KSamplerSelect", sampler_name=sampler_name), "sigmas": sigmas}


def custom(model, seed=1, label=1, **inputs):
    latent = {"latent_image": {"samples": torch.zeros(2, 4, 12, 12)}, "noise": host()("RandomNoise", noise_seed=seed)}
    return counted(model, "SamplerCustomAdvanced", **custom_parts(model, label=label) | latent | inputs)


def with_options(model, **options):
    """As a node would patch it that sets these `model_options`."""
    (clone := model.clone()).model_options.update(options)
    return clone


def distance(result, stock):
    return float((result.latents - stock.latents).norm() / stock.latents.norm())


def learned(model, speed=2, **inputs):
    """`model` under Fastguide Speed, after one run with a seed and a prompt that no test uses again."""
    ksampler(fast := host()("FastguideSpeed", model=model, speed=speed), seed=0, label=0, **inputs)
    return fast
