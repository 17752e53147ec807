"""Addressing, scalars and the cross-program sum that all three kernels share.

A launch has `chunks` programs for each sample, and each strides over its sample in blocks. `SPEC` is a
`geometry.Spec`. Offsets are int64 throughout.
"""

import triton
import triton.language as tl

from fastguide_kernels import operands
from fastguide_kernels.gpu import geometry

TINY = tl.constexpr(operands.TINY)
MAX_CHUNKS = tl.constexpr(geometry.MAX_CHUNKS)
GEOMETRY_SUMS = tl.constexpr(operands.GEOMETRY_SUMS)
FOLD = tl.constexpr(4)


@triton.jit
def place(chunks):
    """This program's sample and chunk. The grid is flat because its second axis ends at 65,535."""
    program = tl.program_id(0).to(tl.int64)
    return program // chunks, program % chunks


@triton.jit
def address(row, index, OPERAND: tl.constexpr, SPEC: tl.constexpr):
    """Pointers to the elements `index` of one sample. For dense latents the loop is empty and the stride is 1."""
    for dim in tl.static_range(len(SPEC.sizes)):
        row += (index % SPEC.sizes[dim]) * SPEC.strides[OPERAND][dim]
        index //= SPEC.sizes[dim]
    return row + index * SPEC.strides[OPERAND][len(SPEC.sizes)]


@triton.jit
def read(row, index, size, OPERAND: tl.constexpr, SPEC: tl.constexpr):
    return tl.load(address(row, index, OPERAND, SPEC), index < size, other=0.0).to(tl.float32)


@triton.jit
def write(row, index, size, value, OPERAND: tl.constexpr, SPEC: tl.constexpr):
    tl.store(address(row, index, OPERAND, SPEC), value.to(row.dtype.element_ty), index < size)


@triton.jit
def scalar(pointer, number, sample, STRIDE: tl.constexpr):
    """`number`, plus this sample's entry of a tensor if there is one. In fp64, since t - s cancels."""
    value = tl.full((), number, tl.float64)
    if pointer is not None:
        loaded = tl.load(pointer + sample * STRIDE)
        if loaded.dtype != tl.float64:
            loaded = loaded.to(tl.float32)
        value += loaded.to(tl.float64)
    return value


@triton.jit
def scalars(pointers, omega, start, end, convention, sample, SPEC: tl.constexpr):
    """The weight, the paper's t - s and 1 - s, and the scale from the model's outputs to velocities.

    The loops work in the model's units, and the scale is applied to their weights and to their sums.
    """
    origin, direction, gain, _, pole = convention
    omega = scalar(pointers[0], omega, sample, SPEC.scalar_strides[0])
    start = scalar(pointers[1], start, sample, SPEC.scalar_strides[1])
    end = scalar(pointers[2], end, sample, SPEC.scalar_strides[2])
    remaining = ((1 - origin) - direction * start).to(tl.float32)
    divisor = (1 - pole) + pole * remaining
    scale = tl.where(divisor == 0, 0.0, tl.div_rn(gain, tl.where(divisor == 0, 1.0, divisor)))
    return omega.to(tl.float32), (direction * (end - start)).to(tl.float32), remaining, scale


@triton.jit
def read_outputs(x_ptr, cond_ptr, uncond_ptr, rows, sample, index, size, lean, SPEC: tl.constexpr):
    """x, the two velocities and delta, in the model's units."""
    cond = read(cond_ptr + sample * rows[1], index, size, 1, SPEC)
    x, uncond = tl.zeros_like(cond), cond
    if uncond_ptr is not None:
        uncond = read(uncond_ptr + sample * rows[2], index, size, 2, SPEC)
    delta = cond - uncond
    if x_ptr is not None:
        x = read(x_ptr + sample * rows[0], index, size, 0, SPEC)
        if SPEC.leans:
            cond, uncond = cond + lean * x, uncond + lean * x
    return x, cond, uncond, delta


@triton.jit
def zero_sum(SPEC: tl.constexpr):
    return tl.zeros((SPEC.block // FOLD,), tl.float32)


@triton.jit
def fold(terms):
    """Adds neighbours, which one thread holds, so that an accumulator takes a quarter of the registers."""
    return tl.sum(tl.reshape(terms, (terms.shape[0] // FOLD, FOLD)), 1)


@triton.jit
def publish(partials, sums, chunk, chunks):
    for k in tl.static_range(len(sums)):
        tl.store(partials + k * chunks + chunk, tl.sum(sums[k]))


@triton.jit
def arrives_last(counter, chunks):
    """Whether every other program of this sample has published. Nobody waits, so nothing can deadlock."""
    tl.debug_barrier()  # one thread signs for the program, after all its threads have stored
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == chunks - 1
    tl.store(counter, 0, last)  # ready for the next launch
    return last


@triton.jit
def totals(partials, chunks, COUNT: tl.constexpr):
    """The published sums over all chunks, in an order that does not depend on who arrived when.

    All loads come first, since each sum ends in a barrier that no load can pass. `.cg` bypasses L1.
    """
    chunk = tl.arange(0, MAX_CHUNKS)
    parts = ()
    for k in tl.static_range(COUNT):
        parts += (tl.load(partials + k * chunks + chunk, chunk < chunks, other=0.0, cache_modifier=".cg"),)
    return [tl.sum(part) for part in parts]


@triton.jit
def add_geometry(sums, x, cond, delta):
    return sums[0] + fold(cond * cond), sums[1] + fold(delta * delta), sums[2] + fold(x * x), sums[3] + fold(x * delta)


@triton.jit
def finish_stats(partials, chunks, stats_ptr, sample, step, remaining, scale):
    """The five statistics from the published `add_geometry` sums; stored too, if `stats_ptr` is given."""
    cond_cond, delta_delta, x_x, x_delta = totals(partials, chunks, GEOMETRY_SUMS)
    cond_norm, delta_norm = tl.sqrt(scale * scale * cond_cond + TINY), tl.sqrt(scale * scale * delta_delta + TINY)
    cosine = scale * x_delta / (tl.sqrt(x_x + TINY) * delta_norm)
    stats = tl.log(cond_norm), tl.log(delta_norm), cosine, tl.log(remaining), tl.log(step)
    if stats_ptr is not None:
        for k in tl.static_range(5):
            tl.store(stats_ptr + sample * 5 + k, stats[k])
    return stats
