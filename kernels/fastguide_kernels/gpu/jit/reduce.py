"""The pass that writes no latent: the statistics, and the weights of a rule or of the guidance network."""

import triton
import triton.language as tl

from fastguide_kernels.gpu.jit.common import (
    GEOMETRY_SUMS,
    add_geometry,
    arrives_last,
    finish_stats,
    place,
    publish,
    read_outputs,
    scalars,
    zero_sum,
)
from fastguide_kernels.gpu.jit.network import HIDDEN_FLOATS, finish_network, start_network
from fastguide_kernels.gpu.jit.rules import add_moments, base_velocity, finish_rule, pilot_means


@triton.jit(do_not_specialize=["chunks", "scratch"])
def reduce_kernel(
    x_ptr, cond_ptr, uncond_ptr, stats_ptr, guidance_ptr, counters, partials, weights_ptr, embedding_ptr,
    omega_ptr, start_ptr, end_ptr,
    omega: tl.float64, start: tl.float64, end: tl.float64, convention, rule_first, rule_second,
    size, rows, chunks, scratch, SPEC: tl.constexpr,
):  # fmt: skip
    """Leaves each sample's (weight, extra) at `guidance_ptr` for `step_kernel`. A rule alone needs no `x_ptr`."""
    sample, chunk = place(chunks)
    lean = convention[3]
    weight, step, remaining, scale = scalars(
        (omega_ptr, start_ptr, end_ptr), omega, start, end, convention, sample, SPEC
    )
    hidden = partials + sample * scratch
    geometry_partials = hidden + (HIDDEN_FLOATS if weights_ptr is not None else 0)
    moment_partials = geometry_partials + GEOMETRY_SUMS * chunks

    if weights_ptr is not None:
        embedding_ptr += sample * SPEC.embedding_stride
        start_network(weights_ptr, embedding_ptr, hidden, 1 - remaining, step, chunk, chunks, SPEC)
    if SPEC.rule == "rescale":
        cond_mean, delta_mean = pilot_means(x_ptr, cond_ptr, uncond_ptr, rows, sample, size, lean, SPEC)

    zero = zero_sum(SPEC)
    geometry = zero, zero, zero, zero
    moments = zero, zero, zero, zero, zero
    for first in range(chunk * SPEC.block, size, chunks * SPEC.block):
        index = first + tl.arange(0, SPEC.block).to(tl.int64)
        x, cond, uncond, delta = read_outputs(x_ptr, cond_ptr, uncond_ptr, rows, sample, index, size, lean, SPEC)
        if x_ptr is not None:
            geometry = add_geometry(geometry, x, cond, delta)
        if SPEC.rule == "rescale":
            inside = index < size
            moments = add_moments(
                moments, tl.where(inside, cond - cond_mean, 0), tl.where(inside, delta - delta_mean, 0)
            )
        elif SPEC.rule != "":
            moments = add_moments(moments, base_velocity(cond, uncond, SPEC), delta)

    if x_ptr is not None:
        publish(geometry_partials, geometry, chunk, chunks)
    if SPEC.rule != "":
        publish(moment_partials, moments, chunk, chunks)
    if arrives_last(counters + sample, chunks):
        extra = 0.0
        if x_ptr is not None:
            stats = finish_stats(geometry_partials, chunks, stats_ptr, sample, step, remaining, scale)
        if weights_ptr is not None:
            weight = finish_network(weights_ptr, hidden, stats, 1 - remaining, step, size, SPEC)
        if SPEC.rule != "":
            weight, extra = finish_rule(moment_partials, chunks, size, scale, weight, rule_first, rule_second, SPEC)
        if guidance_ptr is not None:
            tl.store(guidance_ptr + 2 * sample, weight)
            tl.store(guidance_ptr + 2 * sample + 1, extra)
