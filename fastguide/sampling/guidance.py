"""What a sampling loop needs to know about a weight, whether the loop is ours or a pipeline's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastguide.schedules import BoundSchedule, Constant, FixedSchedule, NetworkSchedule
from fastguide.step.arguments import checked_weight
from fastguide.step.calls import Weight, geometric_stats
from fastguide.step.linear import Mix, linear_step
from fastguide.step.rules import GuidanceRule

Guidance = Tensor | FixedSchedule | BoundSchedule
Span = tuple[float, float]  # a step's s and t


def resolve(omega: Weight, x: Tensor, embedding: Callable[[], Tensor]) -> Guidance:
    """`omega` ready for steps on `x`. `embedding` is called only for a learned schedule."""
    if isinstance(omega, NetworkSchedule):
        return omega.to(x.device).bind(embedding())
    if isinstance(omega, FixedSchedule | BoundSchedule):
        return omega
    weight = checked_weight("omega", omega, x)
    return weight if isinstance(weight, Tensor) else Constant(weight)


def guided_rows(omega: Guidance, spans: Sequence[Span], x: Tensor) -> list[Tensor | None]:
    """For each step, the samples that need the unconditional pass, or None for all.

    This is settled before the loop, so that no step waits for the device.
    """
    if isinstance(omega, FixedSchedule):
        nobody = x.new_empty(0, dtype=torch.long)
        return [None if omega.weight(s) else nobody for s, _ in spans]
    guided = omega.gates(spans) if isinstance(omega, BoundSchedule) else omega
    if guided is None:
        return [None] * len(spans)
    on_host = (guided != 0).cpu().expand(len(spans), len(x))
    return [None if rows.all() else rows.nonzero()[:, 0].to(x.device) for rows in on_host]


def weight_at(
    omega: Guidance, x: Tensor, v_cond: Tensor, v_uncond: Tensor, span: Span, sigmas: bool = False
) -> Tensor | float:
    """The weight of one step. With `sigmas` the velocities have diffusers' sign."""
    s, t = span
    if not isinstance(omega, BoundSchedule):
        return omega if isinstance(omega, Tensor) else omega.weight(s)
    if sigmas:
        return omega.weight(x, geometric_stats(x, v_cond, v_uncond, sigma=1 - s, sigma_next=1 - t))
    return omega.weight(x, geometric_stats(x, v_cond, v_uncond, s=s, t=t))


def per_sample(weight: Tensor | float, x: Tensor) -> Tensor:
    return x.new_zeros(len(x), dtype=torch.float32) + weight


def guided_velocity(
    x: Tensor, v_cond: Tensor, v_uncond: Tensor, weight: Tensor | float, rule: GuidanceRule | None
) -> Tensor:
    """Eq. 6 in the dtype of `x`."""
    return linear_step(x, v_cond, v_uncond, omega=weight, s=0, t=1, mix=Mix(0, 1), rule=rule)[0]


def combine(cond: Tensor, uncond: Tensor, *, omega: Tensor | float, rule: GuidanceRule | None = None) -> Tensor:
    return guided_velocity(cond, cond, uncond, checked_weight("omega", omega, cond), rule)
