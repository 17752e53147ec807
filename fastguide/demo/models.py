"""A flow model and two classifiers for small grey images. Conditions are one-hot, and all zeros means none."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def time_features(s: Tensor) -> Tensor:
    angles = s[:, None] * torch.arange(1, 9, device=s.device) * math.pi / 2
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class MlpFlow(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 256, depth: int = 3) -> None:
        super().__init__()
        self.context = nn.Sequential(nn.Linear(16 + classes, width), nn.SiLU())
        self.first, self.last = nn.Linear(math.prod(shape), width), nn.Linear(width, math.prod(shape))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )

    def forward(self, x: Tensor, s: Tensor, cond: Tensor) -> Tensor:
        context = self.context(torch.cat([time_features(s), cond], dim=1))
        h = self.first(x.flatten(1))
        for block in self.blocks:
            h = h + block(h + context)
        return self.last(h).view_as(x)


class Classifier(nn.Module):
    def __init__(self, features: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.features, self.head = features, nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))

    def log_probability(self, x: Tensor, cond: Tensor) -> Tensor:
        return -F.cross_entropy(self(x), cond, reduction="none")


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.SiLU())


def plain_classifier(shape: tuple[int, ...], classes: int) -> Classifier:
    """Three convolutions and a dense layer: the reward."""
    body = nn.Sequential(_conv(shape[0], 16), _conv(16, 32, 2), _conv(32, 64, 2), nn.Flatten())
    flat = 64 * math.ceil(shape[1] / 4) * math.ceil(shape[2] / 4)
    return Classifier(nn.Sequential(body, nn.Linear(flat, 64), nn.SiLU()), 64, classes)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_conv(width, width), nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.branch(x))


def residual_classifier(shape: tuple[int, ...], classes: int) -> Classifier:
    """A small ResNet with global pooling: the judge, which no schedule is trained against."""
    stem = _conv(shape[0], 24, 2 if shape[1] > 16 else 1)
    body = nn.Sequential(stem, _Residual(24), _conv(24, 48, 2), _Residual(48), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Classifier(body, 48, classes)
