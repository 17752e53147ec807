"""The backbones that plans are measured on. Each takes diffusers' sigmas, and class labels as its prompts."""

import math
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F

import fastguide as fg
from benchmarks.frontier.conv_flow import ConvFlow
from benchmarks.measure import DEVICE
from examples import fashion_pipeline
from fastguide.demo.models import MlpFlow
from fastguide.demo.testbed import fit, flow_loss
from fastguide.runtime.files import write_atomically
from fastguide.sampling.grid import time_grid
from fastguide.workflows.backbone import load_backbone
from fastguide.workflows.options import PAPER_NEGATIVE, ModelOptions
from tests.plans.flows import made_sensitive

NEGATIVE = 10  # the label of the unconditional pass
# Stable Diffusion's noise levels.
ALPHAS = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)
SD_SIGMAS = np.sqrt((1 - ALPHAS) / ALPHAS)


@dataclass(frozen=True)
class Call:
    """The stock call, which calibration sees."""

    steps: int = 28
    shift: float = 3.0
    omega: object = 3.5
    rule: object = None
    strength: float = 1.0  # below 1 the call starts from a noised picture
    zoom: float = 1.0  # of the latents' sides


@dataclass(frozen=True)
class Backbone:
    model: Callable  # (x, sigma, labels) -> the derivative of x by sigma
    shape: tuple
    decode: Callable  # to pixels in [0, 1]
    exploding: bool = False
    stock: Call = Call()
    resizes: bool = True
    pipe: object = None
    prompts: object = None

    def sigmas(self, call):
        levels = 1 - np.array(time_grid(call.steps, call.shift))
        if self.exploding:
            levels = np.interp(1000 * levels, np.arange(1001), [0, *SD_SIGMAS])
        return levels[round(call.steps * (1 - call.strength)) :].tolist()

    def start(self, call, labels, seed):
        shape = (len(labels), self.shape[0], *(round(side * call.zoom) for side in self.shape[1:]))
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
        sigma = self.sigmas(call)[0]
        if call.strength == 1:
            return noise * math.hypot(1, sigma) if self.exploding else noise
        whole = replace(call, strength=1.0, steps=8)
        picture = self.sample(whole, self.start(whole, labels, seed + 1), labels.roll(1))[0]
        return picture + sigma * noise if self.exploding else picture.lerp(noise, sigma)

    def both(self, x, sigma, labels):
        return self.model(torch.cat([x, x]), sigma, torch.cat([labels, torch.full_like(labels, NEGATIVE)])).chunk(2)

    def sample(self, call, x, labels, **options):
        """The latents, and the model's passes for each sample."""
        passes, options = 0, {"sigmas": self.sigmas(call), "variance_exploding": self.exploding} | options
        for step in fg.Stepper(omega=call.omega, rule=call.rule, **options):
            outputs = self.both(x, step.sigma, labels) if step.guided else [self.model(x, step.sigma, labels)]
            x, passes = step(x, *outputs), passes + len(outputs)
        return x, passes


def _one_hot(labels):
    return F.one_hot(labels, NEGATIVE + 1)[:, :NEGATIVE].float()


def _pixels(x):
    return (x / 2 + 0.5).clamp(0, 1)


def _flow(velocity, resizes=False):
    return Backbone(
        lambda x, sigma, y: -velocity(x, x.new_full((len(x),), 1 - sigma), _one_hot(y)),
        (1, 14, 14),
        _pixels,
        resizes=resizes,
    )


def _noise_loss(model, pixels, cond):
    level, noise = torch.randint(1000, (len(pixels),), device=pixels.device), torch.randn_like(pixels)
    alpha = pixels.new_tensor(ALPHAS)[level].view(-1, 1, 1, 1)
    cond = cond * (torch.rand_like(cond[:, :1]) > 0.15)
    return F.mse_loss(model(alpha.sqrt() * pixels + (1 - alpha).sqrt() * noise, 1 - level / 1000, cond), noise)


def _trained(kind, loss, steps, folder):
    """A network of this kind for Fashion-MNIST, which is read from `folder` if it has been trained before."""
    torch.manual_seed(0)
    network, path = kind((1, 14, 14), NEGATIVE).to(DEVICE), folder / f"{kind.__name__}-{loss.__name__}.safetensors"
    if not path.exists():
        data, _ = fashion_pipeline.load_fashion(fashion_pipeline.DEBIAN_FOLDER, torch.device(DEVICE))
        write_atomically(path, safetensors.torch.save(fit(network, loss, data, steps, path.stem).state_dict()))
    network.load_state_dict(safetensors.torch.load_file(path))
    return network.eval().requires_grad_(False)


def _noise_prediction(folder):
    """The U-Net, trained as Stable Diffusion is."""
    network = _trained(ConvFlow, _noise_loss, 2000, folder)

    def model(x, sigma, labels):
        time = 1 - np.interp(sigma, SD_SIGMAS, np.arange(1000)) / 1000
        return network(x / math.hypot(1, sigma), x.new_full((len(x),), time), _one_hot(labels))

    return Backbone(model, (1, 14, 14), _pixels, exploding=True, stock=Call(shift=1.0))


def _flux(folder):
    if not (pipeline := folder / "text-to-image/pipeline").exists():
        subprocess.run([sys.executable, fashion_pipeline.__file__, pipeline.parent], check=True)
    backbone = load_backbone(str(pipeline), ModelOptions(dtype="float32"))
    backbone.pipe.to(backbone.device)
    prompts = backbone.encode_prompts([*fashion_pipeline.CAPTIONS, PAPER_NEGATIVE])

    def model(x, sigma, labels):
        return -backbone.velocity(x, x.new_full((len(x),), 1 - sigma), {k: v[labels] for k, v in prompts.items()})

    shape = tuple(backbone.encode_images(torch.zeros(1, 3, 32, 32)).shape[1:])
    return Backbone(model, shape, backbone.decode, pipe=backbone.pipe, prompts=prompts)


BACKBONES = {
    "Flux example": _flux,
    "MLP": lambda folder: _flow(_trained(MlpFlow, flow_loss, 5000, folder)),
    "sensitive MLP": lambda folder: _flow(made_sensitive(_trained(MlpFlow, flow_loss, 5000, folder), 196)),
    "U-Net": lambda folder: _flow(_trained(ConvFlow, flow_loss, 2000, folder), True),
    "noise prediction": _noise_prediction,
}
