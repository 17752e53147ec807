"""The energy distance: the MMD of the kernel -|x - y|^exponent."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

COINCIDENT = 1e-12  # a squared distance below which two points exert no force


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


def _pairs(a: Cloud, b: Cloud, exponent: float) -> tuple[Tensor, Tensor]:
    """The mean of |a_i - b_j|^exponent over pairs of two points, and [..., N, M] factors of a_i - b_j in its gradient.

    There is no [N, M, D] temporary.
    """
    squares = (a.squares.unsqueeze(-1) + b.squares.unsqueeze(-2)).sub_(a.points @ b.points.mT, alpha=2)
    if a is b:
        squares.diagonal(dim1=-2, dim2=-1).zero_()
    share = 1 / (squares.shape[-2] * (squares.shape[-1] - (a is b)))
    factors = (share * squares ** (exponent / 2 - 1)).masked_fill_(squares < COINCIDENT, 0)
    return (factors * squares).sum((-2, -1)), exponent * factors


def energy_score(ours: Tensor, real: Cloud) -> Tensor:
    """The part of the squared energy distance that depends on `ours`, [..., N, D], without bias."""
    own = Cloud.of(ours, real.centre)
    return 2 * _pairs(own, real, 1.0)[0] - _pairs(own, own, 1.0)[0]


def energy_score_and_gradient(ours: Tensor, real: Cloud, exponent: float = 1.0) -> tuple[Tensor, Tensor]:
    """`energy_score` for any exponent, and its gradient, whose closed form takes half the operations of autograd."""
    own = Cloud.of(ours, real.centre)
    (across, pull), (within, push) = _pairs(own, real, exponent), _pairs(own, own, exponent)
    gradient = torch.addcmul(push @ own.points, pull.sum(-1, True) - push.sum(-1, True), own.points)
    return 2 * across - within, gradient.sub_(pull @ real.points).mul_(2)
