"""The energy distance: the MMD of the kernel -|x - y|^exponent."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Cloud(NamedTuple):
    """[..., N, D] points less a [..., 1, D] centre, which keeps the digits of their distances, and [..., N] squares."""

    points: Tensor
    centre: Tensor
    squares: Tensor

    @classmethod
    def of(cls, points: Tensor, centre: Tensor | None = None) -> Self:
        centre = points.mean(-2, keepdim=True) if centre is None else centre
        points = points - centre
        return cls(points, centre, points.square().sum(-1))


def _powered(a: Cloud, b: Cloud, exponent: float) -> Tensor:
    """|a_i - b_j|^exponent, without an [N, M, D] temporary."""
    squares = a.squares[..., :, None] + b.squares[..., None, :] - 2 * (a.points @ b.points.mT)
    return squares.clamp(min=1e-12) ** (exponent / 2)


def _between_others(distances: Tensor) -> Tensor:
    count = distances.shape[-1]
    return (distances * (1 - torch.eye(count, device=distances.device))).sum((-2, -1)) / (count * (count - 1))


def energy_score(ours: Tensor, real: Cloud, exponent: float = 1.0) -> Tensor:
    """The part of the squared energy distance that depends on `ours`, [..., N, D], without bias."""
    own = Cloud.of(ours, real.centre)
    return 2 * _powered(own, real, exponent).mean((-2, -1)) - _between_others(_powered(own, own, exponent))


def energy_distance(ours: Tensor, real: Tensor) -> Tensor:
    """Zero on average for two draws of one distribution."""
    cloud = Cloud.of(real)
    return energy_score(ours, cloud) - _between_others(_powered(cloud, cloud, 1.0))
