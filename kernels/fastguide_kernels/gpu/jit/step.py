"""The CFG combine, the step and the statistics in one pass."""

import triton
import triton.language as tl

from fastguide_kernels.gpu.jit.common import (
    add_geometry,
    arrives_last,
    finish_stats,
    fold,
    place,
    publish,
    read,
    read_outputs,
    scalars,
    totals,
    write,
    zero_sum,
)
from fastguide_kernels.gpu.jit.rules import base_velocity


@triton.jit
def add_earlier(result, miss, pointer, rows, sample, index, size, mix, forecast, K: tl.constexpr, SPEC: tl.constexpr):
    if pointer is not None:
        earlier = read(pointer + sample * rows[5 + K], index, size, 5 + K, SPEC)
        result += mix[2 + K] * earlier
        if forecast is not None:
            miss += forecast[1 + K] * earlier
    return result, miss


@triton.jit(do_not_specialize=["chunks", "scratch"])
def step_kernel(
    x_ptr, cond_ptr, uncond_ptr, out_ptr, stats_ptr, guidance_ptr, counters, partials, omega_ptr, start_ptr, end_ptr,
    keep_ptr, earlier0, earlier1, earlier2, earlier3,
    omega: tl.float64, start: tl.float64, end: tl.float64, convention, mix, forecast,
    size, rows, chunks, scratch, SPEC: tl.constexpr,
):  # fmt: skip
    """out = x + step * (cond + omega * delta + extra * base), or the combination whose weights are `mix`.

    With `guidance_ptr`, omega and extra are what `reduce_kernel` left there. Only rules have the last term.
    `rows` and `SPEC.strides` describe x, cond, uncond, out, keep and the earlier velocities, in that order.
    With a `forecast`, `stats_ptr` gets the sums of its check.
    """
    sample, chunk = place(chunks)
    weight, step, remaining, scale = scalars(
        (omega_ptr, start_ptr, end_ptr), omega, start, end, convention, sample, SPEC
    )
    if guidance_ptr is not None:
        weight = tl.load(guidance_ptr + 2 * sample)
        extra = tl.load(guidance_ptr + 2 * sample + 1)

    lean, zero = convention[3], zero_sum(SPEC)
    sums = zero, zero, zero, zero
    for first in range(chunk * SPEC.block, size, chunks * SPEC.block):
        index = first + tl.arange(0, SPEC.block).to(tl.int64)
        x, cond, uncond, delta = read_outputs(x_ptr, cond_ptr, uncond_ptr, rows, sample, index, size, lean, SPEC)
        velocity = cond + weight * delta  # Eq. 6
        if SPEC.rule != "":
            velocity += extra * base_velocity(cond, uncond, SPEC)
        if mix is None:
            result = x + step * scale * velocity  # Eq. 4
        else:
            result = mix[0] * x + mix[1] * scale * velocity
            miss = -scale * velocity
            if forecast is not None:
                miss += forecast[0] * x
            result, miss = add_earlier(result, miss, earlier0, rows, sample, index, size, mix, forecast, 0, SPEC)
            result, miss = add_earlier(result, miss, earlier1, rows, sample, index, size, mix, forecast, 1, SPEC)
            result, miss = add_earlier(result, miss, earlier2, rows, sample, index, size, mix, forecast, 2, SPEC)
            result, miss = add_earlier(result, miss, earlier3, rows, sample, index, size, mix, forecast, 3, SPEC)
        write(out_ptr + sample * rows[3], index, size, result, 3, SPEC)
        if keep_ptr is not None:
            tl.debug_barrier()  # it may be an earlier velocity, whose element another thread may still have to read
            write(keep_ptr + sample * rows[4], index, size, scale * velocity, 4, SPEC)
        if forecast is not None:
            sums = sums[0] + fold(miss * miss), sums[1] + fold(x * x), zero, zero
        elif stats_ptr is not None:
            sums = add_geometry(sums, x, cond, delta)

    if stats_ptr is not None:
        partials += sample * scratch
        publish(partials, sums, chunk, chunks)
        if arrives_last(counters + sample, chunks):
            if forecast is not None:
                missed, squared = totals(partials, chunks, 2)
                tl.store(stats_ptr + 2 * sample, missed)
                tl.store(stats_ptr + 2 * sample + 1, squared)
            else:
                finish_stats(partials, chunks, stats_ptr, sample, step, remaining, scale)
