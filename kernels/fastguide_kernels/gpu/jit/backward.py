"""The gradients of the plain step in one pass. That of `x` is the incoming gradient itself."""

import triton
import triton.language as tl

from fastguide_kernels.gpu.jit.common import arrives_last, fold, place, publish, read, scalars, totals, write, zero_sum


@triton.jit(do_not_specialize=["chunks", "scratch"])
def backward_kernel(
    grad_ptr, cond_ptr, uncond_ptr, grad_cond_ptr, grad_uncond_ptr, grad_omega_ptr, counters, partials,
    omega_ptr, start_ptr, end_ptr,
    omega: tl.float64, start: tl.float64, end: tl.float64, convention,
    size, rows, chunks, scratch, SPEC: tl.constexpr,
):  # fmt: skip
    """Fills whichever gradients have a pointer. The velocities are read only for that of omega."""
    sample, chunk = place(chunks)
    weight, step, _, scale = scalars((omega_ptr, start_ptr, end_ptr), omega, start, end, convention, sample, SPEC)

    along_delta = zero_sum(SPEC)
    for first in range(chunk * SPEC.block, size, chunks * SPEC.block):
        index = first + tl.arange(0, SPEC.block).to(tl.int64)
        grad = step * scale * read(grad_ptr + sample * rows[0], index, size, 0, SPEC)
        if grad_omega_ptr is not None:
            cond = read(cond_ptr + sample * rows[1], index, size, 1, SPEC)
            along_delta += fold(grad * (cond - read(uncond_ptr + sample * rows[2], index, size, 2, SPEC)))
        if grad_cond_ptr is not None:
            write(grad_cond_ptr + sample * rows[3], index, size, (1 + weight) * grad, 3, SPEC)
        if grad_uncond_ptr is not None:
            write(grad_uncond_ptr + sample * rows[3], index, size, -weight * grad, 3, SPEC)

    if grad_omega_ptr is not None:
        partials += sample * scratch
        publish(partials, (along_delta,), chunk, chunks)
        if arrives_last(counters + sample, chunks):
            tl.store(grad_omega_ptr + sample, totals(partials, chunks, 1)[0])
