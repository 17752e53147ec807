"""The pretrained `google/ddpm-cifar10-32` under each sampler, with the pictures of stock and peers kept on disk."""

import functools
import hashlib
import math
import os
import sys

import diffusers as d
import numpy as np
import safetensors.torch
import torch
from diffusers.utils.torch_utils import randn_tensor

from benchmarks.measure import DEVICE
from benchmarks.report import ROOT
from fastguide.runtime.files import write_atomically

MODEL, STEPS, BATCH = "google/ddpm-cifar10-32", 28, 4
KEPT = ROOT / "runs/cifar"
# ER-SDE is ComfyUI's alone, so it is measured only if COMFYUI names a checkout.
SCHEDULERS = {
    "DDIM": (d.DDIMScheduler, {}),
    "Euler ancestral": (d.EulerAncestralDiscreteScheduler, {}),
    "DDPM": (d.DDPMScheduler, {}),
    "DPM++ SDE": (d.DPMSolverMultistepScheduler, {"algorithm_type": "sde-dpmsolver++"}),
    "SA-Solver": (d.SASolverScheduler, {}),
    "LCM": (d.LCMScheduler, {}),
}
SAMPLERS = [*SCHEDULERS, *["ER-SDE"] * ("COMFYUI" in os.environ)]


@functools.cache
def pretrained():
    pipe = d.DDPMPipeline.from_pretrained(MODEL)
    pipe.unet.to(DEVICE, memory_format=torch.channels_last).requires_grad_(False)
    return pipe


def sigma_at(timestep):
    alphas = pretrained().scheduler.alphas_cumprod.numpy()
    return float(np.interp(float(timestep), range(len(alphas)), np.sqrt((1 - alphas) / alphas)))


def denoiser(unet):
    """The U-Net as k-diffusion calls a model."""
    levels = [sigma_at(timestep) for timestep in range(1000)]

    def model(x, sigma, **_):
        level = float(sigma.max())
        timestep = torch.tensor(np.interp(level, levels, range(1000)), dtype=torch.float32)
        return x - level * unet(x / math.hypot(1, level), timestep, return_dict=False)[0]

    return model


class Pipeline:
    """diffusers' DDPM pipeline, for any scheduler and with a seed for each picture."""

    def __init__(self, unet, kind, config):
        self.unet, self.scheduler = unet, kind.from_config(pretrained().scheduler.config, **config)

    def __call__(self, seeds, steps=STEPS):
        generator = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.scheduler.set_timesteps(steps)
        x = randn_tensor((len(seeds), 3, 32, 32), generator, torch.device(DEVICE)) * self.scheduler.init_noise_sigma
        for t in self.scheduler.timesteps:
            noise = self.unet(self.scheduler.scale_model_input(x, t), t, return_dict=False)[0]
            options = {} if isinstance(self.scheduler, d.UniPCMultistepScheduler) else {"generator": generator}
            x = self.scheduler.step(noise, t, x, **options).prev_sample
        return x


def er_sde():
    sys.path.insert(0, os.environ["COMFYUI"])
    import comfy.cli_args

    comfy.cli_args.args.cpu = DEVICE == "cpu"
    from unittest import mock

    from comfy.k_diffusion.sampling import sample_er_sde

    def sampler(model, x, sigmas, **options):
        """It asks the model only whether it is a flow, which an object of no class of ComfyUI's is not."""
        return sample_er_sde(mock.Mock(side_effect=model), x, sigmas, disable=True, **options)

    return sampler


def run_k_sampler(sampler, unet, seeds):
    generator = [torch.Generator().manual_seed(seed) for seed in seeds]
    sigmas = torch.tensor([*map(sigma_at, range(945, -1, -35)), 0.0])

    def noise(*_):
        return randn_tensor((len(seeds), 3, 32, 32), generator, torch.device(DEVICE))

    return sampler(denoiser(unet), noise() * math.hypot(1, sigmas[0]), sigmas, noise_sampler=noise)


def run(sampler, unet, seeds):
    if sampler == "ER-SDE":
        return run_k_sampler(er_sde(), unet, seeds)
    return Pipeline(unet, *SCHEDULERS[sampler])(seeds)


def kept(name, count, make):
    """The tensors that `make(seeds)` gives for the first `count` test pictures, each batch of them computed once."""
    parts = []
    for first in range(100, 100 + count, BATCH):
        path = KEPT / f"{hashlib.sha256(repr((name, first)).encode()).hexdigest()[:20]}.safetensors"
        if not path.exists():
            write_atomically(path, safetensors.torch.save({"": make(range(first, first + BATCH)).contiguous().cpu()}))
        parts.append(safetensors.torch.load_file(path)[""])
    return torch.cat(parts)


def stock(sampler, count):
    """[count, STEPS + 1, 3, 32, 32]: each step's denoised picture, and then the result."""

    def make(seeds):
        denoised = []

        def unet(x, t, **options):
            output = pretrained().unet(x, t, **options)
            denoised.append(x * math.hypot(1, sigma_at(t)) - sigma_at(t) * output[0])
            return output

        result = run(sampler, unet, seeds)
        return torch.stack([*denoised, result], 1)

    return kept(("stock", sampler), count, make)


def pixels(x):
    return (x.nan_to_num() / 2 + 0.5).clamp(0, 1)


def psnrs(x, reference):
    """[B], in dB."""
    return -10 * (pixels(x.cpu()) - pixels(reference)).square().flatten(1).mean(1).clamp(min=1e-12).log10()
