"""The CFG combine, the step and the statistics in one pass."""

import triton
import triton.language as tl

from fastguide_kernels.gpu.jit.common import (
    add_geometry,
    arrives_last,
    finish_stats,
    place,
    publish,
    read,
    read_outputs,
    scalars,
    write,
    zero_sum,
)
from fastguide_kernels.gpu.jit.rules import base_velocity


@triton.jit
def add_earlier(result, pointer, rows, sample, index, size, mix, K: tl.constexpr, SPEC: tl.constexpr):
    if pointer is not None:
        result += mix[2 + K] * read(pointer + sample * rows[5 + K], index, size, 5 + K, SPEC)
    return result


@triton.jit(do_not_specialize=["chunks", "scratch"])
def step_kernel(
    x_ptr, cond_ptr, uncond_ptr, out_ptr, stats_ptr, guidance_ptr, counters, partials, omega_ptr, start_ptr, end_ptr,
    keep_ptr, earlier0, earlier1, earlier2, earlier3,
    omega: tl.float64, start: tl.float64, end: tl.float64, convention, mix,
    size, rows, chunks, scratch, SPEC: tl.constexpr,
):  # fmt: skip
    """out = x + step * (cond + omega * delta + extra * base), or the combination whose weights are `mix`.

    With `guidance_ptr`, omega and extra are what `reduce_kernel` left there. Only rules have the last term.
    `rows` and `SPEC.strides` describe x, cond, uncond, out, keep and the earlier velocities, in that order.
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
            result = add_earlier(result, earlier0, rows, sample, index, size, mix, 0, SPEC)
            result = add_earlier(result, earlier1, rows, sample, index, size, mix, 1, SPEC)
            result = add_earlier(result, earlier2, rows, sample, index, size, mix, 2, SPEC)
            result = add_earlier(result, earlier3, rows, sample, index, size, mix, 3, SPEC)
        write(out_ptr + sample * rows[3], index, size, result, 3, SPEC)
        if keep_ptr is not None:
            tl.debug_barrier()  # it may be an earlier velocity, whose element another thread may still have to read
            write(keep_ptr + sample * rows[4], index, size, scale * velocity, 4, SPEC)
        if stats_ptr is not None:
            sums = add_geometry(sums, x, cond, delta)

    if stats_ptr is not None:
        partials += sample * scratch
        publish(partials, sums, chunk, chunks)
        if arrives_last(counters + sample, chunks):
            finish_stats(partials, chunks, stats_ptr, sample, step, remaining, scale)
