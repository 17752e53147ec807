"""The Euler loop (eq. 4) around a model that is a function."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fastguide.plans.plan import Plan
from fastguide.sampling.flow import Adjust, Cond, Embed, Flow, Velocity, is_compiled
from fastguide.sampling.grid import time_grid
from fastguide.sampling.guidance import Guidance, Omega
from fastguide.sampling.stepper import Stepper
from fastguide.step.arguments import check_latent
from fastguide.step.rules import GuidanceRule


class Transition(NamedTuple):
    s: float
    t: float
    x: Tensor
    v_cond: Tensor
    v_uncond: Tensor
    x_next: Tensor
    stats: Tensor | None  # if asked for, on a step that guides any sample


@torch.no_grad()
def follow(stepper: Stepper, flow: Flow, x: Tensor, cond: Cond, with_stats: bool = False) -> Iterator[Transition]:
    flow = flow.beside(cond)
    for step in stepper:
        s, stats = x.new_full((len(x),), step.s, dtype=torch.float32), None
        if not step.guided:
            v_cond = v_uncond = flow.conditional(x, s, cond)
        else:
            rows = None if step.rows is None or is_compiled(flow.velocity) else step.rows
            v_cond, v_uncond = flow.both(x, s, cond, rows)
        if step.guided and flow.adjust is not None:
            x_next = step.adjusted(x, v_cond, v_uncond, flow.adjust)
            stats = step.stats(x, v_cond, v_uncond) if with_stats else None
        elif step.guided and with_stats:
            x_next, stats = step.with_stats(x, v_cond, v_uncond)
        else:
            x_next = step(x, v_cond, v_uncond)
        yield Transition(step.s, step.t, x, v_cond, v_uncond, x_next, stats)
        x = x_next


def trajectory(
    flow: Flow,
    x: Tensor,
    cond: Cond,
    omega: Omega,
    times: Sequence[float],
    rule: GuidanceRule | None = None,
    backend: str = "auto",
    with_stats: bool = False,
) -> Iterator[Transition]:
    """Each step from `x` in turn, for training. A learned `omega` must be bound."""
    with torch.no_grad():
        return follow(Stepper(omega=omega, times=times, rule=rule, backend=backend), flow, x, cond, with_stats)


class _Options(TypedDict, total=False):
    steps: int | Sequence[float]
    shift: float
    embed: Embed | None
    adjust: Adjust | None
    rule: GuidanceRule | None
    plan: Plan | None
    calibrate: Plan | None
    speed: float | None
    max_error: float | None
    backend: str


@overload
def sample(
    velocity: Velocity,
    noise: Tensor,
    cond: Cond,
    *,
    negative: Cond,
    omega: Omega,
    return_omega: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def sample(
    velocity: Velocity,
    noise: Tensor,
    cond: Cond,
    *,
    negative: Cond,
    omega: Omega,
    return_omega: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@torch.no_grad()
def sample(
    velocity: Velocity,
    noise: Tensor,
    cond: Cond,
    *,
    negative: Cond,
    omega: Omega,
    steps: int | Sequence[float] = 32,
    shift: float = 1.0,
    embed: Embed | None = None,
    adjust: Adjust | None = None,
    rule: GuidanceRule | None = None,
    plan: Plan | None = None,
    calibrate: Plan | None = None,
    speed: float | None = None,
    max_error: float | None = None,
    return_omega: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Integrates the guided flow from `noise` to data. No unconditional pass runs where omega is known to be zero.

        x = fg.sample(velocity, noise, cond, negative=negative, omega=fg.Interval(4.0, 0.1, 0.6), steps=28)

    Args:
        velocity: `velocity(x, s, cond)`, with `s` a [B] tensor that is 0 at noise and 1 at data.
        noise: [B, ...] starting latents. They are not changed.
        cond, negative: The batch's conditions, and one condition without a batch dimension to guide away from.
        omega: A number, a [B] tensor, a function of s, or any schedule. A learned one is moved to `noise` and bound.
        steps, shift: A number of equal steps or the times themselves, and diffusers' shift of them.
        embed: Gives the [B, E] embedding of `cond` for a learned schedule, if `cond` is not one itself.
        adjust: `adjust(guided, v_cond)`, for a model that changes its guided velocity, as Qwen-Image does.
        rule, backend: As in `guided_euler_step`.
        plan, calibrate: A `Plan` to follow, which runs the model on fewer steps, or one to record this call in.
        speed, max_error: As in `fg.guide`, beside `plan`. Beside `calibrate`, a call is recorded only if it must be.
        return_omega: Return `(samples, weights)`, with the weights that were used as [steps, B].
    """
    check_latent("noise", noise, noise)
    flow = Flow(velocity, negative, embed, adjust)
    flow.check(cond, len(noise))
    if plan is calibrate is None and (speed is not None or max_error is not None):
        raise TypeError("fg.sample keeps nothing between calls, so speed and max_error need plan= or calibrate= too")
    stepper = Stepper(
        omega=Guidance(omega).for_batch(noise, lambda: flow.embedding(cond)).omega,
        times=time_grid(steps, shift),
        rule=rule,
        plan=plan,
        calibrate=calibrate,
        speed=speed,
        max_error=max_error,
        record=return_omega,
        backend=backend,
    )
    for transition in follow(stepper, flow, noise, cond):
        x = transition.x_next
    return (x, torch.stack(list(stepper.weights.values()))) if return_omega else x
