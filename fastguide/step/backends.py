"""Sends a checked step to its back end: directly, as an operator that can be traced, or to the reference."""

import math

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.nn import Parameter

from fastguide.step.table import MODULES, REFERENCE
from fastguide.step.tracing import is_transformed
from fastguide_kernels.operands import Network, Operands, Rule, Scalar
from fastguide_kernels.reference import network
from fastguide_kernels.reference import step as reference

# A subclass, such as a distributed or a fake tensor, may have no memory for a kernel to read.
_PLAIN = frozenset((Tensor, Parameter, type(None)))


def _needs_reference(o: Operands) -> bool:
    return not (type(o.x) in _PLAIN and type(o.cond) in _PLAIN and type(o.uncond) in _PLAIN) or is_transformed()


def _wants_grad(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _needs_grad(o: Operands) -> bool:
    if not torch.is_grad_enabled():
        return False
    x, cond, uncond, omega, _, start, end, _, _, _, _, memory = o
    if cond.requires_grad or (x is not None and x.requires_grad) or (uncond is not None and uncond.requires_grad):
        return True
    if type(omega) is Network:
        if omega.weights.requires_grad or omega.embedding.requires_grad:
            return True
        omega = 0.0
    if memory is None and type(omega) is type(start) is type(end) is float:
        return False
    return _wants_grad(omega, start, end, *(() if memory is None else memory.history))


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
    if backend == REFERENCE or _needs_reference(o):
        return reference.stats(_with_tensors(o) if is_compiling() else o)
    if not is_compiling():
        return MODULES[backend].stats(o)
    from fastguide.step import operators

    tensors = (v if v is None else _as_tensor(v, o.cond).detach() for v in (*o[:3], o.start, o.end))
    return operators.stats(backend, *tensors, list(o.convention))


def step(backend: str, o: Operands) -> tuple[Tensor, Tensor | None]:
    """The result, and the statistics if they were asked for. `backend` is what `table.choose` gave."""
    compiling, needs_grad, out = is_compiling(), _needs_grad(o), o.out
    if backend == REFERENCE or _needs_reference(o):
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
    plain = o.rule is None and o.uncond is not None and o.convention.lean == 0 and not _wants_grad(o.start, o.end)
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
