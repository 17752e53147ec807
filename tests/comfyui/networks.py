"""A model that needs no training and takes latents of any size: the denoiser of a mixture of Gaussian fields."""

import math

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, CHANNELS = 4, 4


class Fields(nn.Module):
    """Each class has a smooth mean and a spectrum of its own. `rows` counts the samples that have gone through it."""

    def __init__(self, flow=True, seed=0, waves=6):
        super().__init__()
        self.flow, self.rows, generator = flow, 0, torch.Generator().manual_seed(seed)
        self.means = nn.Linear(waves, CLASSES * CHANNELS, bias=False).requires_grad_(False)  # which a LoRA can change
        self.means.weight.copy_(0.25 * torch.randn(CLASSES * CHANNELS, waves, generator=generator))

    def forward(self, x, sigma, context, control=None):
        self.rows += len(x)
        noise = sigma if self.flow else sigma / math.hypot(1, sigma)
        data = 1 - sigma if self.flow else noise / sigma
        planes = x.reshape(len(x), 1, x.shape[1], -1, *(x.shape[-2:] if x.ndim > 3 else (1, x.shape[-1])))
        height, width = planes.shape[-2:]
        down, across = torch.meshgrid(torch.arange(height) / height, torch.arange(width) / width, indexing="ij")
        orders = torch.arange(self.means.in_features)
        waves = torch.cos(math.tau * (down[..., None] * (orders % 3) + across[..., None] * (orders // 3)) + orders)
        means = self.means(waves).movedim(-1, 0).view(CLASSES, CHANNELS, 1, height, width)[:, : x.shape[1]]
        means = means if control is None else means + control

        frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.fftfreq(width))
        variances = 4 / (1 + (frequency / torch.linspace(0.08, 0.14, CLASSES).view(-1, 1, 1, 1, 1)) ** 2.5)
        spread, centred = data**2 * variances + noise**2, torch.fft.fft2(planes - data * means, norm="ortho")
        # Tempered, so that the classes compete for as long at any size.
        likely = (-8 * (centred.abs() ** 2 / spread + spread.log()).flatten(2).mean(2)).softmax(1)
        asked = context.mean(1)
        weights = torch.where(asked.any(1, keepdim=True), asked, likely)[..., None, None, None, None]
        picture = (weights * (means + torch.fft.ifft2(data * variances / spread * centred, norm="ortho").real)).sum(1)
        picture = picture.view_as(x)
        return (x - picture) / sigma if self.flow else (x - data * picture) / noise


def prompt(label, **options):
    """ComfyUI's conditioning for a class, or for none."""
    tokens = torch.zeros(CLASSES) if label is None else F.one_hot(torch.tensor(label), CLASSES).float()
    return [[tokens.view(1, 1, -1), options]]
