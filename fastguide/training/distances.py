"""The energy distance: the MMD of the kernel -|x - y|^exponent."""

import torch
from torch import Tensor


def _powered(a: Tensor, b: Tensor, exponent: float) -> Tensor:
    """|a_i - b_j|^exponent for [..., N, D] and [..., M, D], without an [N, M, D] temporary."""
    squares = a.square().sum(-1)[..., :, None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT
    return squares.clamp(min=1e-12) ** (exponent / 2)


def _between_others(distances: Tensor) -> Tensor:
    count = distances.shape[-1]
    return (distances * (1 - torch.eye(count, device=distances.device))).sum((-2, -1)) / (count * (count - 1))


def energy_score(ours: Tensor, real: Tensor, exponent: float = 1.0) -> Tensor:
    """The part of the squared energy distance that depends on `ours`, without bias. Clouds are [..., N, D]."""
    centre = real.mean(-2, keepdim=True)
    ours, real = ours - centre, real - centre
    return 2 * _powered(ours, real, exponent).mean((-2, -1)) - _between_others(_powered(ours, ours, exponent))


def energy_distance(ours: Tensor, real: Tensor) -> Tensor:
    """Zero on average for two draws of one distribution."""
    centred = real - real.mean(-2, keepdim=True)
    return energy_score(ours, real) - _between_others(_powered(centred, centred, 1.0))
