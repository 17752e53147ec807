"""Flows for testing plans, which need no training."""

import torch
import torch.nn.functional as F

CLASSES, SIZE = 6, 48
NEGATIVE = torch.zeros(CLASSES)
_generator = torch.Generator().manual_seed(0)
MEANS = 0.35 * torch.randn(CLASSES, SIZE, generator=_generator)
VARIANCES = torch.logspace(-1.5, 0.5, SIZE)[torch.rand(CLASSES, SIZE, generator=_generator).argsort(1)]


def mixture(x, s, cond):
    """The exact velocity toward one of six Gaussians, or toward all of them where `cond` is zero."""
    x, s = x.float()[:, None], s[:, None, None]
    spread, centred = s**2 * VARIANCES + (1 - s) ** 2, x - s * MEANS
    weights = (-0.5 * (centred**2 / spread + spread.log()).sum(-1)).softmax(1)
    weights = torch.where(cond.any(1, keepdim=True), cond, weights)
    return (weights[..., None] * (MEANS + (s * VARIANCES - (1 - s)) / spread * centred)).sum(1)


def made_sensitive(velocity, size, gain=20.0, pairs=12):
    """Adds an early stirring of some directions, which multiplies a small error there many times over."""
    axes = torch.linalg.qr(torch.randn(size, 2 * pairs, generator=torch.Generator().manual_seed(1)))[0]

    def sensitive(x, s, cond):
        basis = axes.to(x.device)
        stirred = torch.sin(2 * x.flatten(1) @ basis).roll(pairs, 1) @ basis.T
        return velocity(x, s, cond) + (gain * torch.exp(-2 * (s[:, None] / 0.3) ** 2) * stirred).view_as(x)

    return sensitive


def problem(count, seed):
    """Noise and conditions. Even seeds have the even classes, and odd seeds the odd ones."""
    noise = torch.randn(count, SIZE, generator=torch.Generator().manual_seed(seed))
    return noise, F.one_hot(2 * (torch.arange(count) % 3) + seed % 2, CLASSES).float()
