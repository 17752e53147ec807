"""The guidance rules. Each returns (weight, extra, base), for the velocity cond + weight * delta + extra * base."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastguide_kernels.operands import TINY, ZERO_STAR_EPS, Rule, Scalar
from fastguide_kernels.twin.algebra import add_scaled, dot, rows

Mix = tuple[Scalar, Tensor, Tensor]


def rescale(cond: Tensor, uncond: Tensor, delta: Tensor, omega: Scalar, rule: Rule) -> Mix:
    """Scales the guided velocity by 1 + phi * (std(cond) / std(guided) - 1)."""

    def spread(v: Tensor) -> Tensor:
        centred = rows(v) - rows(v).mean(1, keepdim=True)
        return dot(centred, centred)

    guided = spread(add_scaled(cond, omega, delta))
    flat = guided <= TINY
    ratio = (spread(cond) + TINY).sqrt() / (torch.where(flat, 1.0, guided) + TINY).sqrt()
    extra = rule.first * torch.where(flat, 0.0, ratio - 1)
    return omega * (1 + extra), extra, cond


def zero_star(cond: Tensor, uncond: Tensor, delta: Tensor, omega: Scalar, rule: Rule) -> Mix:
    """Guides away from alpha * uncond, the projection of cond on uncond. 1 - alpha is formed without cancelling."""
    return omega, omega * (ZERO_STAR_EPS - dot(uncond, delta)) / (dot(uncond, uncond) + ZERO_STAR_EPS), uncond


def apg(cond: Tensor, uncond: Tensor, delta: Tensor, omega: Scalar, rule: Rule) -> Mix:
    """Caps the norm of delta, and scales its part along cond by eta."""
    _, eta, threshold = rule
    if threshold > 0:
        omega = omega * (threshold / (dot(delta, delta) + TINY).clamp(min=threshold**2).sqrt())
    return omega, omega * (eta - 1) * dot(cond, delta) / (dot(cond, cond) + TINY), cond


RULES: dict[str, Callable[[Tensor, Tensor, Tensor, Scalar, Rule], Mix]] = {
    "rescale": rescale,
    "zero_star": zero_star,
    "apg": apg,
}
