"""What follows from a sample's few numbers: the statistics, the weights of each rule, and the network's window.

These use nothing but operators, so the reference applies them to [B] tensors and Numba compiles them for numbers.

A rule returns (weight, extra), for the guided velocity `cond + weight * delta + extra * base`. Its `moments` are the
sums of base^2, base * delta, delta^2, base and delta. The base is uncond for `zero_star`, and cond for the others.
"""

from typing import Any

from fastguide_kernels.operands import FLAT, TINY, ZERO_STAR_EPS

Value = Any  # a number, or a tensor with one for each sample


def scale_of(gain: float, pole: float, remaining: Value) -> Value:
    """From the model's outputs to velocities, given 1 - s. At the data itself a denoised prediction moves nothing."""
    divisor = (1 - pole) + pole * remaining
    return gain * (divisor != 0) / (divisor + (divisor == 0))


def geometry(cond_cond: Value, delta_delta: Value, x_x: Value, x_delta: Value) -> tuple[Value, Value, Value]:
    """|cond|, |delta| and cos(x, delta)."""
    delta_norm = (delta_delta + TINY) ** 0.5
    return (cond_cond + TINY) ** 0.5, delta_norm, x_delta / ((x_x + TINY) ** 0.5 * delta_norm)


def clock(s: Value, dt: Value, window: float) -> tuple[Value, Value, Value]:
    """The three times that the guidance network sees. One with a window is blind to the step's length."""
    return (s, s, 0 * s) if window else (s, s + dt, dt)


def overlap(place: Value, window: float, shift: float, s: Value, t: Value) -> Value:
    """The share of the step from s to t that lies in the window, whose `place` is from 0 to 1. It is continuous."""
    s, t = shift * s / (1 + (shift - 1) * s), shift * t / (1 + (shift - 1) * t)
    opens = (1 - window) * place
    closes = opens + window
    inside = (t * (t < closes) + closes * (t >= closes)) - (s * (s > opens) + opens * (s <= opens))
    return abs(inside * (inside > 0)) / (t - s + TINY)


def rescale(moments: tuple[Value, ...], size: int, omega: Value, phi: float, _: float) -> tuple[Value, Value]:
    """Scales the guided velocity by 1 + phi * (std(cond) / std(guided) - 1), unless it is flat up to rounding.

    The moments are taken around values near the means, or a large mean would swamp the variances.
    """
    cond_cond, cond_delta, delta_delta, cond_sum, delta_sum = moments
    guided_sum = cond_sum + omega * delta_sum
    spread = abs(cond_cond - cond_sum * cond_sum / size)
    guided_spread = cond_cond + omega * (2 * cond_delta + omega * delta_delta) - guided_sum * guided_sum / size
    rounding = FLAT * (cond_cond + omega * omega * delta_delta) + TINY
    varies, flat = guided_spread > rounding, guided_spread <= rounding
    extra = phi * (((spread + TINY) / (guided_spread * varies + flat)) ** 0.5 - 1) * varies
    return omega * (1 + extra), extra


def zero_star(moments: tuple[Value, ...], size: int, omega: Value, _: float, __: float) -> tuple[Value, Value]:
    """Guides away from alpha * uncond, the projection of cond on uncond. 1 - alpha is formed without cancelling."""
    return omega, omega * (ZERO_STAR_EPS - moments[1]) / (moments[0] + ZERO_STAR_EPS)


def apg(moments: tuple[Value, ...], size: int, omega: Value, eta: float, threshold: float) -> tuple[Value, Value]:
    """Caps the norm of delta, and scales its part along cond by eta."""
    if threshold > 0:
        squared, cap = moments[2], threshold * threshold
        omega = omega * threshold / (squared * (squared > cap) + cap * (squared <= cap)) ** 0.5
    return omega, omega * (eta - 1) * moments[1] / (moments[0] + TINY)


RULES = {"rescale": rescale, "zero_star": zero_star, "apg": apg}
