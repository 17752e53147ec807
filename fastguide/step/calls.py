"""The guided Euler step, its statistics, and the guided prediction alone."""

from typing import Literal, overload

from torch import Tensor

from fastguide.schedules import BoundSchedule, Constant
from fastguide.step import backends
from fastguide.step.arguments import check_latent, check_latents, check_out, check_unguided, checked_times
from fastguide.step.rules import GuidanceRule, lowered
from fastguide.step.table import choose
from fastguide.step.weights import Weight, given_weight, is_timed, step_weight
from fastguide_kernels.operands import Convention, Memory, Mix, Operands, Scalar

_AS_GIVEN = Convention()
_GUIDED_ALONE = Memory(Mix(0.0, 1.0))


@overload
def guided_euler_step(
    x: Tensor, v_cond: Tensor, v_uncond: Tensor | None = ..., *, omega: Weight | None = ...,
    guidance_scale: Scalar | None = ..., s: Scalar | None = ..., t: Scalar | None = ..., sigma: Scalar | None = ...,
    sigma_next: Scalar | None = ..., prediction: str = ..., rule: GuidanceRule | None = ...,
    return_stats: Literal[False] = ..., out: Tensor | None = ..., backend: str = ...,
) -> Tensor: ...  # fmt: skip
@overload
def guided_euler_step(
    x: Tensor, v_cond: Tensor, v_uncond: Tensor | None = ..., *, omega: Weight | None = ...,
    guidance_scale: Scalar | None = ..., s: Scalar | None = ..., t: Scalar | None = ..., sigma: Scalar | None = ...,
    sigma_next: Scalar | None = ..., prediction: str = ..., rule: GuidanceRule | None = ...,
    return_stats: Literal[True], out: Tensor | None = ..., backend: str = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def guided_euler_step(
    x: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor | None = None,
    *,
    omega: Weight | None = None,
    guidance_scale: Scalar | None = None,
    s: Scalar | None = None,
    t: Scalar | None = None,
    sigma: Scalar | None = None,
    sigma_next: Scalar | None = None,
    prediction: str = "velocity",
    rule: GuidanceRule | None = None,
    return_stats: bool = False,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """`x + (t - s) * (v_cond + omega * (v_cond - v_uncond))`, computed in fp32 and rounded once to the dtype of `x`.

        x = fg.guided_euler_step(x, v_cond, v_uncond, guidance_scale=7.0, sigma=0.9, sigma_next=0.85)

    Args:
        x, v_cond, v_uncond: [B, ...] latents of one shape, with any strides, each fp32, bf16 or fp16. `v_uncond` may be
            None where the weight is zero.
        omega: The guidance weight (0 is the conditional model): a number, a 0-d or [B] tensor, or a schedule.
        guidance_scale: `omega + 1`, as diffusers counts. Give one of the two.
        s, t: The step's times, with noise at 0 and data at 1: numbers, 0-d or [B] tensors.
        sigma, sigma_next: Or diffusers' times, with diffusers' velocities: the step is then `sigma_next - sigma`.
        prediction: "velocity", or "denoised" if the model's outputs are clean latents. Rules and statistics then see
            the velocities that they stand for, which with sigmas are `(x - denoised) / sigma`.
        rule: `Rescale`, `ZeroStar` or `APG`, in place of the plain combination.
        return_stats: Also return the `geometric_stats` of the inputs.
        out: Where to write the result. It may be one of the inputs.
        backend: "auto" (Triton on a GPU, Numba on a CPU), "triton", "cpu", or "torch" for the PyTorch reference.
    """
    check_latents(x, v_cond, v_uncond)
    if out is not None:
        check_out(out, x)
    needs_stats = return_stats or type(omega) is BoundSchedule
    start, end, convention = checked_times(s, t, sigma, sigma_next, prediction, x, is_timed(omega), needs_stats)
    weight, offset = step_weight(omega, guidance_scale, x, start, end, convention)
    rule_given = None if rule is None else lowered(rule)
    if v_uncond is None:
        check_unguided(weight, offset)
        rule_given = None  # every rule is v_cond at omega = 0
    operands = Operands(x, v_cond, v_uncond, weight, offset, start, end, convention, rule_given, return_stats, out)
    result, stats = backends.step(choose(backend, x), operands)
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
    prediction: str = "velocity",
    backend: str = "auto",
) -> Tensor:
    """[B, 5] fp32, without gradient: log|v_cond|, log|delta|, cos(x, delta), log(1 - s), log(t - s).

        stats = fg.geometric_stats(x, v_cond, v_uncond, sigma=0.9, sigma_next=0.85)

    `delta` is `v_cond - v_uncond`. A state has the same statistics in either convention of time, and for either kind
    of prediction. The arguments are those of `guided_euler_step`.
    """
    check_latents(x, v_cond, v_uncond)
    check_latent("v_uncond", v_uncond, x)
    times = checked_times(s, t, sigma, sigma_next, prediction, x, True, True)
    return backends.stats(choose(backend, x), Operands(x, v_cond, v_uncond, 0.0, 0.0, *times))


def combine(
    cond: Tensor,
    uncond: Tensor | None,
    *,
    omega: Scalar | Constant | None = None,
    guidance_scale: Scalar | None = None,
    rule: GuidanceRule | None = None,
    backend: str = "auto",
) -> Tensor:
    """The guided prediction alone, `cond + omega * (cond - uncond)`, in the dtype of `cond`, for a solver of your own.

        noise = fg.combine(noise_cond, noise_uncond, guidance_scale=7.0, rule=fg.Rescale(0.7))

    The outputs may be of any kind, and a rule acts on them as they are. There is no time here, so for a hand-set
    schedule pass `omega=schedule.weight(s)`. The other arguments are those of `guided_euler_step`.
    """
    check_latent("cond", cond, cond)
    if is_timed(omega):
        raise TypeError("combine knows no time, so it takes no schedule: pass schedule.weight(s), or use fg.Stepper")
    weight, offset = given_weight(omega.omega if isinstance(omega, Constant) else omega, guidance_scale, cond)
    rule_given = lowered(rule)
    if uncond is None:
        check_unguided(weight, offset)
        rule_given = None
    else:
        check_latent("uncond", uncond, cond, "cond")
    operands = Operands(None, cond, uncond, weight, offset, 0.0, 1.0, _AS_GIVEN, rule_given, memory=_GUIDED_ALONE)
    return backends.step(choose(backend, cond), operands)[0]
