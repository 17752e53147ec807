"""The CFG combine, the Euler step and the statistics in one pass."""

import triton
import triton.language as tl

from fastguide_kernels.jit.common import (
    add_geometry,
    arrives_last,
    finish_stats,
    place,
    publish,
    read,
    scalars,
    write,
    zero_sum,
)
from fastguide_kernels.jit.rules import base_velocity


@triton.jit(do_not_specialize=["chunks", "scratch"])
def step_kernel(
    x_ptr, cond_ptr, uncond_ptr, out_ptr, stats_ptr, mix_ptr, counters, partials, omega_ptr, start_ptr, end_ptr,
    omega: tl.float64, start: tl.float64, end: tl.float64,
    size, rows, chunks, scratch, SPEC: tl.constexpr,
):  # fmt: skip
    """out = x + step * (cond + omega * delta + extra * base).

    With `mix_ptr`, omega and extra are what `reduce_kernel` left there. Only rules have the last term.
    """
    sample, chunk = place(chunks)
    weight, step, remaining = scalars((omega_ptr, start_ptr, end_ptr), omega, start, end, sample, SPEC)
    if mix_ptr is not None:
        weight = tl.load(mix_ptr + 2 * sample)
        extra = tl.load(mix_ptr + 2 * sample + 1)

    zero = zero_sum(SPEC)
    sums = zero, zero, zero, zero
    for first in range(chunk * SPEC.block, size, chunks * SPEC.block):
        index = first + tl.arange(0, SPEC.block).to(tl.int64)
        x = read(x_ptr + sample * rows[0], index, size, 0, SPEC)
        cond = read(cond_ptr + sample * rows[1], index, size, 1, SPEC)
        uncond = read(uncond_ptr + sample * rows[2], index, size, 2, SPEC)
        delta = cond - uncond
        velocity = cond + weight * delta  # Eq. 6
        if SPEC.rule != "":
            velocity += extra * base_velocity(cond, uncond, SPEC)
        write(out_ptr + sample * rows[3], index, size, x + step * velocity, 3, SPEC)  # Eq. 4
        if stats_ptr is not None:
            sums = add_geometry(sums, x, cond, delta)

    if stats_ptr is not None:
        partials += sample * scratch
        publish(partials, sums, chunk, chunks)
        if arrives_last(counters + sample, chunks):
            finish_stats(partials, chunks, stats_ptr, sample, step, remaining, SPEC)
