"""Sends a checked step to the launchers, to the operators that wrap them, or to the PyTorch twin."""

import importlib.util
import math
from types import ModuleType

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastguide_kernels.operands import Network, Rule, Scalar
from fastguide_kernels.twin import network as network_twin
from fastguide_kernels.twin import step as twin

HAS_TRITON = importlib.util.find_spec("triton") is not None
_launch: ModuleType | None = None


def _launchers() -> ModuleType:
    """Triton is imported by the first step that needs it."""
    global _launch
    if _launch is None:
        from fastguide_kernels import launch

        _launch = launch
    return _launch


def _interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def uses_kernels(backend: str, x: Tensor) -> bool:
    if backend == "auto":
        return x.is_cuda and HAS_TRITON and x.numel() > 0
    if backend == "torch":
        return False
    if backend != "triton":
        raise ValueError(f'backend must be "auto", "triton" or "torch", got {backend!r}')
    if not HAS_TRITON:
        raise ValueError('backend="triton" needs Triton: pip install triton, or pass backend="auto"')
    if not (x.is_cuda or (x.is_cpu and (is_compiling() or _interpreting()))):
        raise ValueError(
            f'backend="triton" got tensors on {x.device}: move them to a GPU, pass backend="auto", '
            "or set TRITON_INTERPRET=1 before Triton is imported"
        )
    return x.numel() > 0


def _as_tensor(value: Scalar, x: Tensor) -> Tensor:
    """Adding to a tensor keeps a float symbolic under torch.compile, where `torch.full` would recompile for each."""
    if isinstance(value, Tensor):
        return value
    return x.new_zeros((), dtype=torch.float32 if x.is_mps else torch.float64) + value


def _wants_grad(*values: object) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _clobbers(out: Tensor, source: Tensor) -> bool:
    """Whether writing one element of `out` may change another element of `source`."""
    if out is source:
        return False
    gap = out.data_ptr() - source.data_ptr()
    if gap == 0 and out.stride() == source.stride() and out.dtype == source.dtype:
        return False
    return gap < _extent(source) if gap >= 0 else -gap < _extent(out)


def stats(
    x: Tensor, v_cond: Tensor, v_uncond: Tensor, start: Scalar, end: Scalar, sigmas: bool, kernels: bool
) -> Tensor:
    if is_compiling():
        start, end = _as_tensor(start, x).detach(), _as_tensor(end, x).detach()
        if kernels:
            from fastguide_kernels import ops

            return ops.stats(x.detach(), v_cond.detach(), v_uncond.detach(), start, end, sigmas)
    return (_launchers() if kernels else twin).stats(x, v_cond, v_uncond, start, end, sigmas)


def step(
    x: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor,
    omega: Scalar | Network,
    offset: float,
    start: Scalar,
    end: Scalar,
    sigmas: bool,
    rule: Rule | None,
    with_stats: bool,
    out: Tensor | None,
    kernels: bool,
) -> tuple[Tensor, Tensor | None]:
    compiling = is_compiling()
    needs_grad = torch.is_grad_enabled() and (
        x.requires_grad
        or v_cond.requires_grad
        or v_uncond.requires_grad
        or (
            not (type(omega) is type(start) is type(end) is float)
            and _wants_grad(start, end, *(omega[:2] if isinstance(omega, Network) else (omega,)))
        )
    )
    if kernels and not (compiling or needs_grad):
        direct = out is None or not (_clobbers(out, x) or _clobbers(out, v_cond) or _clobbers(out, v_uncond))
        result, geometry = (_launch or _launchers()).step(
            x, v_cond, v_uncond, omega, offset, start, end, sigmas, rule, with_stats, out if direct else None
        )
        if out is not None and direct:
            torch.autograd.graph.increment_version(out)  # autograd cannot see a kernel's writes
        return result if out is None or direct else out.copy_(result), geometry

    if needs_grad and out is not None:  # the backward pass may need what `out` is about to overwrite
        v_cond, v_uncond = (v.clone() if compiling or v is out or _clobbers(out, v) else v for v in (v_cond, v_uncond))
    # The backward kernel covers the latents and omega. Autograd differentiates the twin for a rule or the times.
    if kernels and not (needs_grad and (rule is not None or _wants_grad(start, end))):
        result, geometry = _operator_step(x, v_cond, v_uncond, omega, offset, start, end, sigmas, rule, with_stats)
    else:
        if compiling:
            start, end = _as_tensor(start, x), _as_tensor(end, x)
            omega = omega if isinstance(omega, Network) else _as_tensor(omega, x)
        traced = compiling or needs_grad
        result, geometry = twin.step(x, v_cond, v_uncond, omega, offset, start, end, sigmas, rule, with_stats, traced)
    return result if out is None else out.copy_(result), geometry


def _operator_step(
    x: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor,
    omega: Scalar | Network,
    offset: float,
    start: Scalar,
    end: Scalar,
    sigmas: bool,
    rule: Rule | None,
    with_stats: bool,
) -> tuple[Tensor, Tensor | None]:
    from fastguide_kernels import ops

    geometry = None
    if isinstance(omega, Network):
        geometry = stats(x, v_cond, v_uncond, start, end, sigmas, kernels=True)
        omega = network_twin.omega(omega, geometry, math.prod(x.shape[1:]))
    omega, start, end = _as_tensor(omega, x), _as_tensor(start, x), _as_tensor(end, x)
    fuse_stats = with_stats and geometry is None
    result, fused = ops.step(x, v_cond, v_uncond, omega, offset, start, end, sigmas, *(rule or Rule("")), fuse_stats)
    return result, fused if fuse_stats else geometry if with_stats else None
