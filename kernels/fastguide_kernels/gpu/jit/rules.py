"""Each rule is `cond + weight * delta + extra * base`, with two numbers a sample that follow from five sums."""

import triton
import triton.language as tl

from fastguide_kernels import operands
from fastguide_kernels.gpu.jit.common import TINY, fold, read_outputs, totals

ZERO_STAR_EPS = tl.constexpr(operands.ZERO_STAR_EPS)
FLAT = tl.constexpr(operands.FLAT)
MOMENT_SUMS = tl.constexpr(operands.MOMENT_SUMS)
PILOT = tl.constexpr(64)


@triton.jit
def base_velocity(cond, uncond, SPEC: tl.constexpr):
    return uncond if SPEC.rule == "zero_star" else cond


@triton.jit
def pilot_means(x_ptr, cond_ptr, uncond_ptr, rows, sample, size, lean, SPEC: tl.constexpr):
    """Rough means of cond and delta. Sums taken around them give variances that survive a large mean."""
    index = tl.arange(0, PILOT).to(tl.int64) % size
    _x, cond, _uncond, delta = read_outputs(x_ptr, cond_ptr, uncond_ptr, rows, sample, index, size, lean, SPEC)
    return tl.sum(cond) / PILOT, tl.sum(delta) / PILOT


@triton.jit
def add_moments(sums, base, delta):
    return (
        sums[0] + fold(base * base),
        sums[1] + fold(base * delta),
        sums[2] + fold(delta * delta),
        sums[3] + fold(base),
        sums[4] + fold(delta),
    )


@triton.jit
def finish_rule(partials, chunks, size, scale, omega, first, second, SPEC: tl.constexpr):
    """(weight, extra) from the published `add_moments` sums. `formulas` explains each rule."""
    sums = totals(partials, chunks, MOMENT_SUMS)
    base_base, base_delta, delta_delta = scale * scale * sums[0], scale * scale * sums[1], scale * scale * sums[2]
    if SPEC.rule == "rescale":
        base_sum, guided_sum = scale * sums[3], scale * (sums[3] + omega * sums[4])
        spread = tl.maximum(base_base - base_sum * base_sum / size, 0.0)
        guided_spread = base_base + omega * (2 * base_delta + omega * delta_delta) - guided_sum * guided_sum / size
        varies = guided_spread > (base_base + omega * omega * delta_delta) * FLAT + TINY
        ratio = tl.where(varies, tl.sqrt(spread / tl.maximum(guided_spread, TINY)), 1.0)
        extra = tl.where(omega == 0, 0.0, first * (ratio - 1))
        weight = omega * (1 + extra)
    elif SPEC.rule == "zero_star":
        weight = omega
        extra = omega * (ZERO_STAR_EPS - base_delta) / (base_base + ZERO_STAR_EPS)
    else:
        tl.static_assert(SPEC.rule == "apg")
        weight = omega * tl.where(second > 0, tl.minimum(second / tl.sqrt(delta_delta + TINY), 1.0), 1.0)
        extra = weight * (first - 1) * base_delta / (base_base + TINY)
    return weight, extra
