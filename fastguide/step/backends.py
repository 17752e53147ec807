"""Sends a checked step to its back end: directly, as an operator that can be traced, or to the reference."""

import math

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from fastguide.step.table import MODULES, REFERENCE
from fastguide.step.tracing import are_plain, is_transformed, is_watched
from fastguide_kernels.operands import Network, Operands, Rule, Scalar
from fastguide_kernels.reference import network
from fastguide_kernels.reference import step as reference


def _tensors(o: Operands) -> tuple[object, ...]:
    """All that a kernel would read or write, among numbers and Nones."""
    x, cond, uncond, omega, _, start, end, _, _, _, out, memory = o
    values: tuple[object, ...] = x, cond, uncond, out
    if not (type(omega) is type(start) is type(end) is float):
        values += (*omega[:2], start, end) if type(omega) is Network else (omega, start, end)
    return values if memory is None else (*values, memory.keep, *memory.history)


def _needs_reference(values: tuple[object, ...], compiling: bool) -> bool:
    return not are_plain(values, compiling) or is_transformed() or (not compiling and is_watched())


def _wants_grad(values: tuple[object, ...]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if value is not None and type(value) is not float and getattr(value, "requires_grad", False):
                return True
    return False


def _as_tensor(value: Scalar, like: Tensor) -> Tensor:
    """Adding to a tensor keeps a float symbolic under torch.compile, where `torch.full` would recompile for each."""
    if isinstance(value, Tensor):
        return value
    return like.new_zeros((), dtype=torch.float32 if like.is_mps else torch.float64) + value


def _with_tensors(o: Operands) -> Operands:
    omega = o.omega if isinstance(o.omega, Network) else _as_tensor(o.omega, o.cond)
    start, end = _as_tensor(o.start, o.cond), _as_tensor(o.end, o.cond)
    return Operands(o.x, o.cond, o.uncond, omega, o.offset, start, end, *o[7:])


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def clobbers(out: Tensor, source: Tensor | None) -> bool:
    """Whether writing one element of `out` may change another element of `source`."""
    if source is None or out is source:
        return False
    gap = out.data_ptr() - source.data_ptr()
    if gap == 0 and out.stride() == source.stride() and out.dtype == source.dtype:
        return False
    return gap < extent(source) if gap >= 0 else -gap < extent(out)


def stats(backend: str, o: Operands) -> Tensor:
    compiling = is_compiling()
    if backend == REFERENCE or _needs_reference(_tensors(o), compiling):
        return reference.stats(_with_tensors(o) if compiling else o)
    if not compiling:
        return MODULES[backend].stats(o)
    from fastguide.step import operators

    tensors = (v if v is None else _as_tensor(v, o.cond).detach() for v in (*o[:3], o.start, o.end))
    return operators.stats(backend, *tensors, list(o.convention))


def step(backend: str, o: Operands) -> tuple[Tensor, Tensor | None]:
    """The result, and the statistics if they were asked for. `backend` is what `table.choose` gave."""
    compiling, values, out = is_compiling(), _tensors(o), o.out
    needs_grad = _wants_grad(values)
    if backend == REFERENCE or _needs_reference(values, compiling):
        backend = REFERENCE
    elif not (compiling or needs_grad):
        if out is not None and (clobbers(out, o.x) or clobbers(out, o.cond) or clobbers(out, o.uncond)):
            result, geometry = MODULES[backend].step(o._replace(out=None))
            return out.copy_(result), geometry
        if out is not None:
            increment_version(out)  # autograd cannot see a kernel's writes
        if o.memory is not None and o.memory.keep is not None:
            increment_version(o.memory.keep)
        return MODULES[backend].step(o)

    if needs_grad and out is not None:  # the backward pass may need what `out` is about to overwrite
        o = Operands(o.x, o.cond.clone(), None if o.uncond is None else o.uncond.clone(), *o[3:])
    # The backward kernels cover a plain step's latents and omega. Autograd differentiates the reference for the rest.
    plain = o.rule is None and o.uncond is not None and o.convention.lean == 0 and not _wants_grad((o.start, o.end))
    if backend == REFERENCE or o.memory is not None or (needs_grad and not plain):
        return reference.step(_with_tensors(o) if compiling else o)
    result, geometry = _operator_step(backend, _with_tensors(o))
    return result if out is None else out.copy_(result), geometry


def _operator_step(backend: str, o: Operands) -> tuple[Tensor, Tensor | None]:
    from fastguide.step import operators

    omega, geometry = o.omega, None
    if isinstance(omega, Network):
        geometry = stats(backend, o)
        omega = network.omega(omega, geometry, math.prod(o.cond.shape[1:]))
    fuse_stats = o.with_stats and geometry is None
    scalars = omega, o.start, o.end, list(o.convention), o.offset
    result, fused = operators.step(backend, *o[:3], *scalars, *(o.rule or Rule("")), fuse_stats)
    return result, fused if fuse_stats else geometry if o.with_stats else None
