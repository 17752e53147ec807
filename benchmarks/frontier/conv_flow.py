"""The convolutional backbone among the class-conditional testbeds."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastguide.demo.models import time_features


class _Block(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.norm, self.modulation = nn.GroupNorm(4, width), nn.Linear(context, 2 * width)
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, h: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context)[..., None, None].chunk(2, dim=1)
        return h + self.conv(F.silu(torch.addcmul(shift, self.norm(h), 1 + scale)))


class ConvFlow(nn.Module):
    """A U-Net with three resolutions, for 14x14 images."""

    def __init__(self, shape: tuple[int, ...], classes: int, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        self.context = nn.Sequential(nn.Linear(16 + classes, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU())
        self.first, self.last = (
            nn.Conv2d(shape[0], widths[0], 3, padding=1),
            nn.Conv2d(widths[0], shape[0], 3, padding=1),
        )
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, 1) for fine, coarse in pairs)
        self.up = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairs)
        self.falling = nn.ModuleList(_Block(width, 64) for width in widths[1:])
        self.rising = nn.ModuleList(_Block(width, 64) for width in widths[:-1])

    def forward(self, x: Tensor, s: Tensor, cond: Tensor) -> Tensor:
        context = self.context(torch.cat([time_features(s), cond], dim=1))
        levels = [self.first(x).contiguous(memory_format=torch.channels_last)]
        for down, block in zip(self.down, self.falling, strict=True):
            levels.append(block(down(levels[-1]), context))
        h = levels.pop()
        for up, block in zip(reversed(self.up), reversed(self.rising), strict=True):
            skip = levels.pop()
            h = block(skip + F.interpolate(up(h), skip.shape[2:]), context)
        return self.last(h)
