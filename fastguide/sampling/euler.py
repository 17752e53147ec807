"""The Euler loop (eq. 4) on the fused step."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastguide.sampling.flow import Adjust, Cond, Embed, Flow, Velocity
from fastguide.sampling.guidance import Guidance, guided_rows, guided_velocity, per_sample, resolve, weight_at
from fastguide.step.arguments import check_latent
from fastguide.step.calls import Weight, geometric_stats, guided_euler_step
from fastguide.step.rules import GuidanceRule


class Step(NamedTuple):
    s: float
    t: float
    x: Tensor
    v_cond: Tensor
    v_uncond: Tensor
    x_next: Tensor
    stats: Tensor | None  # if asked for, on a step that guides any sample


def time_grid(steps: int | Sequence[float], shift: float = 1.0) -> list[float]:
    """The times of a sampling run. `shift` above 1 crowds them toward the noise, as diffusers' does."""
    if not shift > 0:
        raise ValueError(f"shift must be positive, got {shift}")
    times = [i / max(steps, 1) for i in range(steps + 1)] if isinstance(steps, int) else [float(t) for t in steps]
    if len(times) < 2 or not all(0 <= s < t <= 1 for s, t in itertools.pairwise(times)):
        raise ValueError(f"steps must be a count of at least 1, or times that rise within [0, 1], got {steps}")
    return [t / (t + shift * (1 - t)) for t in times] if shift != 1 else times


@torch.no_grad()
def trajectory(
    flow: Flow,
    x: Tensor,
    cond: Cond,
    omega: Guidance,
    times: Sequence[float],
    rule: GuidanceRule | None = None,
    backend: str = "auto",
    with_stats: bool = False,
) -> Iterator[Step]:
    spans = list(itertools.pairwise(times))
    for (s, t), rows in zip(spans, guided_rows(omega, spans, x), strict=True):
        v_cond, v_uncond = flow.both(x, x.new_full((len(x),), s, dtype=torch.float32), cond, rows)
        latents, stats = (x, v_cond, v_uncond), None
        options: dict[str, Any] = {"s": s, "t": t, "backend": backend}
        if rows is not None and not len(rows):
            x_next = guided_euler_step(*latents, omega=0.0, **options)
        elif flow.adjust is not None:
            guided = guided_velocity(*latents, weight_at(omega, *latents, (s, t)), rule)
            x_next = torch.add(x, flow.adjust(guided, v_cond), alpha=t - s)
            stats = geometric_stats(*latents, **options) if with_stats else None
        elif with_stats:
            x_next, stats = guided_euler_step(*latents, omega=omega, rule=rule, return_stats=True, **options)
        else:
            x_next = guided_euler_step(*latents, omega=omega, rule=rule, **options)
        yield Step(s, t, *latents, x_next, stats)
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
    adjust: Adjust | None = None,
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
        adjust: `adjust(guided, v_cond)`, for a model that changes its guided velocity, as Qwen-Image does.
        rule, backend: As in `guided_euler_step`.
        return_omega: Return `(samples, weights)`, with the weights that were used as [steps, B].
    """
    check_latent("noise", noise, noise)
    flow = Flow(velocity, negative, embed, adjust)
    flow.check(cond, len(noise))
    guidance = resolve(omega, noise, lambda: flow.embedding(cond))
    weights = []
    for step in trajectory(flow, noise, cond, guidance, time_grid(steps, shift), rule=rule, backend=backend):
        if return_omega:
            weights.append(per_sample(weight_at(guidance, step.x, step.v_cond, step.v_uncond, (step.s, step.t)), noise))
    return (step.x_next, torch.stack(weights)) if return_omega else step.x_next
