"""The two models of the comparison, as ComfyUI's KSampler runs them."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.report import ROOT
from tests.comfyui.real import patcher_of


class Network(nn.Module):
    """Counts its samples. It remembers its outputs, since runs at nearby thresholds share their first steps."""

    def __init__(self, function):
        super().__init__()
        self.function, self.rows, self.outputs = function, 0, {}

    def forward(self, x, sigma, context, control):
        self.rows += len(x)
        key = sigma, hashlib.sha256(torch.cat([x.flatten(), context.flatten()]).numpy()).digest()
        if key not in self.outputs:
            self.outputs[key] = self.function(x, sigma, context[:, 0])
        return self.outputs[key].clone()


@functools.cache
def small():
    from benchmarks.plans.backbones import BACKBONES, NEGATIVE

    with torch.inference_mode(False), torch.enable_grad():
        model = BACKBONES["U-Net"](ROOT / "runs/frontier").model

    def flow(x, sigma, one_hot):
        return model(x, sigma, torch.where(one_hot.any(1), one_hot.argmax(1), NEGATIVE))

    return patcher_of(Network(flow), channels=1)


@functools.cache
def pretrained():
    from diffusers import UNet2DModel

    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32").to(memory_format=torch.channels_last)
    alphas = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    sigmas = np.sqrt((1 - alphas) / alphas)

    def noise(x, sigma, _):
        return unet(x, torch.tensor(np.interp(sigma, sigmas, range(1000)), dtype=torch.float32)).sample.contiguous()

    betas = {"beta_schedule": "sqrt_linear", "linear_start": 1e-4, "linear_end": 0.02}  # ComfyUI's name for linear
    return patcher_of(Network(noise), flow=False, channels=3, **betas)


class Setting(NamedTuple):
    load: Callable
    shape: tuple
    pictures: int
    options: dict  # of KSampler
    samplers: tuple
    windows: tuple  # the caches' start_percent and end_percent, besides their defaults

    def sample(self, comfy, model, sampler, count, seed=1):
        """Pixels in [0, 1], and the passes for each picture. Picture k has the label k + seed."""
        labels = F.one_hot((torch.arange(count) + seed) % 10, 10).float()[:, None]
        inputs = {"positive": [[labels, {}]], "negative": [[0 * labels, {}]], "seed": seed, "sampler_name": sampler}
        before = (network := model.model.diffusion_model.network).rows
        empty = {"samples": torch.zeros(count, *self.shape)}
        latents = comfy("KSampler", model=model, latent_image=empty, **inputs, **self.options)["samples"]
        return (latents.nan_to_num() / 2 + 0.5).clamp(0, 1), (network.rows - before) // count


NOISY = ("euler_ancestral", "dpmpp_2m_sde", "er_sde")
SETTINGS = {
    "small": Setting(
        small,
        (1, 14, 14),
        20,
        {"steps": 28, "cfg": 4.5, "scheduler": "simple"},
        ("euler", "uni_pc", "res_multistep", *NOISY),
        ((0.0, 1.0), (0.0, 0.9), (0.1, 1.0), (0.25, 1.0)),
    ),
    "pretrained": Setting(
        pretrained,
        (3, 32, 32),
        8,
        {"steps": 20, "cfg": 1.0, "scheduler": "normal"},
        ("euler", "euler_ancestral"),
        ((0.0, 1.0), (0.3, 1.0)),
    ),
}
