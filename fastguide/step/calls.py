"""The guided Euler step and its statistics."""

from typing import Any, Literal, overload

from torch import Tensor

from fastguide.schedules import BoundSchedule, FixedSchedule, NetworkSchedule, Schedule
from fastguide.step import backends
from fastguide.step.arguments import check_latents, check_out, checked_times, checked_weight
from fastguide.step.rules import GuidanceRule, check_rule
from fastguide_kernels.operands import Network, Scalar

Weight = Scalar | Schedule | BoundSchedule


@overload
def guided_euler_step(
    x: Tensor, v_cond: Tensor, v_uncond: Tensor, *, return_stats: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def guided_euler_step(
    x: Tensor, v_cond: Tensor, v_uncond: Tensor, *, return_stats: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def guided_euler_step(  # type: ignore[misc]
    x: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor,
    *,
    omega: Weight | None = None,
    guidance_scale: Scalar | None = None,
    s: Scalar | None = None,
    t: Scalar | None = None,
    sigma: Scalar | None = None,
    sigma_next: Scalar | None = None,
    rule: GuidanceRule | None = None,
    return_stats: bool = False,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """`x + (t - s) * (v_cond + omega * (v_cond - v_uncond))`, computed in fp32 and rounded once to the dtype of `x`.

    Args:
        x, v_cond, v_uncond: [B, ...] latents of one shape, with any strides, each fp32, bf16 or fp16.
        omega: The guidance weight (0 is the conditional model): a number, a 0-d or [B] tensor, or a schedule.
        guidance_scale: `omega + 1`, as diffusers counts. Give one of the two.
        s, t: The step's times, with noise at 0 and data at 1: numbers, 0-d or [B] tensors.
        sigma, sigma_next: Or diffusers' times, with diffusers' velocities: the step is then `sigma_next - sigma`.
        rule: `Rescale`, `ZeroStar` or `APG`, in place of the plain combination.
        return_stats: Also return the `geometric_stats` of the inputs.
        out: Where to write the result. It may be one of the inputs.
        backend: "auto" (Triton on a GPU), "triton" or "torch".
    """
    check_latents(x, v_cond, v_uncond)
    kernels = backends.uses_kernels(backend, x)
    if (omega is None) == (guidance_scale is None):
        raise TypeError("pass exactly one of omega and guidance_scale (which is omega + 1)")
    if rule is not None:
        check_rule(rule)
    if out is not None:
        check_out(out, x)
    start, end, sigmas = checked_times(s, t, sigma, sigma_next, x, return_stats or type(omega) is BoundSchedule)

    weight: Scalar | Network
    offset = 0.0
    if omega is None:
        weight, offset = checked_weight("guidance_scale", guidance_scale, x), -1.0
    elif type(omega) is BoundSchedule:
        weight = omega.operand(x, start, end, sigmas)
    elif isinstance(omega, FixedSchedule):
        weight = omega.weight(1 - start if sigmas else start)
    elif isinstance(omega, NetworkSchedule):
        raise TypeError("a learned schedule needs its prompts: pass omega=schedule.bind(embedding)")
    else:
        weight = checked_weight("omega", omega, x)

    lowered = None if rule is None else rule.lower()
    result, stats = backends.step(
        x, v_cond, v_uncond, weight, offset, start, end, sigmas, lowered, return_stats, out, kernels
    )
    return result if stats is None else (result, stats)


def geometric_stats(
    x: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor,
    *,
    s: Scalar | None = None,
    t: Scalar | None = None,
    sigma: Scalar | None = None,
    sigma_next: Scalar | None = None,
    backend: str = "auto",
) -> Tensor:
    """[B, 5] fp32, without gradient: log|v_cond|, log|delta|, cos(x, delta), log(1 - s), log(t - s).

    `delta` is `v_cond - v_uncond`. A state has the same statistics in either convention of time.
    """
    check_latents(x, v_cond, v_uncond)
    kernels = backends.uses_kernels(backend, x)
    return backends.stats(x, v_cond, v_uncond, *checked_times(s, t, sigma, sigma_next, x, True), kernels)
