"""The Euler loop (eq. 4) on the fused step."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastguide.arguments import check_latent, checked_weight
from fastguide.flow import Cond, Embed, Flow, Velocity
from fastguide.rules import GuidanceRule
from fastguide.schedules import BoundSchedule, Constant, FixedSchedule, LearnedSchedule
from fastguide.step import Weight, geometric_stats, guided_euler_step

Guidance = Tensor | FixedSchedule | BoundSchedule


class Step(NamedTuple):
    s: float
    t: float
    x: Tensor
    v_cond: Tensor
    v_uncond: Tensor
    x_next: Tensor


def time_grid(steps: int | Sequence[float], shift: float = 1.0) -> list[float]:
    """The times of a sampling run. `shift` above 1 crowds them toward the noise, as diffusers' does."""
    if not shift > 0:
        raise ValueError(f"shift must be positive, got {shift}")
    times = [i / max(steps, 1) for i in range(steps + 1)] if isinstance(steps, int) else [float(t) for t in steps]
    if len(times) < 2 or not all(0 <= s < t <= 1 for s, t in itertools.pairwise(times)):
        raise ValueError(f"steps must be a count of at least 1, or times that rise within [0, 1], got {steps}")
    return [t / (t + shift * (1 - t)) for t in times] if shift != 1 else times


def resolve(omega: Weight, x: Tensor, embedding: Any) -> Guidance:
    """`omega` ready for steps on `x`. `embedding()` is called only for a learned schedule."""
    if isinstance(omega, LearnedSchedule):
        return omega.to(x.device).bind(embedding())
    if isinstance(omega, FixedSchedule | BoundSchedule):
        return omega
    weight = checked_weight("omega", omega, x)
    return weight if isinstance(weight, Tensor) else Constant(weight)


def guided_rows(omega: Guidance, times: Sequence[float], x: Tensor) -> list[Tensor | None]:
    """For each step, the samples that need the unconditional pass, or None for all.

    This is settled before the loop, so that no step waits for the device.
    """
    starts = times[:-1]
    if isinstance(omega, FixedSchedule):
        nobody = x.new_empty(0, dtype=torch.long)
        return [None if omega.weight(s) else nobody for s in starts]
    if isinstance(omega, Tensor):
        rows = omega.expand(len(x)).nonzero()[:, 0]
        return [None if len(rows) == len(x) else rows] * len(starts)
    return [None] * len(starts)


def weight_used(omega: Guidance, step: Step) -> Tensor:
    """The [B] weights of a step that has been taken."""
    if isinstance(omega, BoundSchedule):
        stats = geometric_stats(step.x, step.v_cond, step.v_uncond, s=step.s, t=step.t)
        return omega.schedule(stats, omega.embedding, step.x[0].numel())
    weight = omega if isinstance(omega, Tensor) else omega.weight(step.s)
    return step.x.new_zeros(len(step.x), dtype=torch.float32) + weight


@torch.no_grad()
def trajectory(
    flow: Flow,
    x: Tensor,
    cond: Cond,
    omega: Guidance,
    times: Sequence[float],
    rule: GuidanceRule | None = None,
    backend: str = "auto",
) -> Iterator[Step]:
    for (s, t), rows in zip(itertools.pairwise(times), guided_rows(omega, times, x), strict=True):
        v_cond, v_uncond = flow.both(x, x.new_full((len(x),), s, dtype=torch.float32), cond, rows)
        guided = rows is None or len(rows) > 0
        weight, step_rule = (omega, rule) if guided else (0.0, None)
        x_next = guided_euler_step(x, v_cond, v_uncond, omega=weight, s=s, t=t, rule=step_rule, backend=backend)
        yield Step(s, t, x, v_cond, v_uncond, x_next)
        x = x_next


@torch.no_grad()
def sample(
    velocity: Velocity,
    noise: Tensor,
    cond: Cond,
    *,
    negative: Cond,
    omega: Weight,
    steps: int | Sequence[float] = 32,
    shift: float = 1.0,
    embed: Embed | None = None,
    rule: GuidanceRule | None = None,
    return_omega: bool = False,
    backend: str = "auto",
) -> Any:
    """Integrates the guided flow from `noise` to data. No unconditional pass runs where omega is known to be zero.

    Args:
        velocity: `velocity(x, s, cond)`, with `s` a [B] tensor that is 0 at noise and 1 at data.
        noise: [B, ...] starting latents. They are not changed.
        cond, negative: The batch's conditions, and one condition without a batch dimension to guide away from.
        omega: A number, a [B] tensor or any schedule. A learned schedule is moved to the latents' device and bound.
        steps, shift: A number of equal steps or the times themselves, and diffusers' shift of them.
        embed: Gives the [B, E] embedding of `cond` for a learned schedule, if `cond` is not one itself.
        rule, backend: As in `guided_euler_step`.
        return_omega: Return `(samples, weights)`, with the weights that were used as [steps, B].
    """
    check_latent("noise", noise, noise)
    flow = Flow(velocity, negative, embed)
    flow.check(cond, len(noise))
    guidance = resolve(omega, noise, lambda: flow.embedding(cond))
    weights = []
    for step in trajectory(flow, noise, cond, guidance, time_grid(steps, shift), rule=rule, backend=backend):
        if return_omega:
            weights.append(weight_used(guidance, step))
    return (step.x_next, torch.stack(weights)) if return_omega else step.x_next
