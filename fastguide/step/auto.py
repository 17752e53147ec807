"""The back end that `"auto"` stands for: the device's kernels, once they have matched the reference there.

The first call of each kind tries a small case. If the kernels fail or differ, as without a C compiler or on an old GPU,
that kind of call uses the reference from then on.
"""

import math
import warnings
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastguide.step.table import BACKENDS, MODULES, REFERENCE, kernels_for
from fastguide_kernels.operands import Gradients, Network, Operands

SHAPE = (2, 8192)  # several programs for each sample
_chosen: dict[Hashable, ModuleType] = {}
_warned: set[str] = set()


def _small(o: Operands) -> Operands:
    """A call like `o` on small latents, the same each time."""
    generator = torch.Generator().manual_seed(0)

    def like(latent: Tensor | None) -> Any:
        return latent if latent is None else torch.randn(SHAPE, generator=generator, device="cpu").to(latent)

    omega: Any = 2.0
    if isinstance(o.omega, Network):
        omega = o.omega._replace(embedding=o.omega.embedding[[0, -1][: len(o.omega.embedding)]])
    memory = o.memory and o.memory._replace(history=tuple(map(like, o.memory.history)), keep=like(o.memory.keep))
    start, end = (o.convention.direction * (time - o.convention.origin) for time in (0.25, 0.5))
    x, cond, uncond = map(like, o[:3])
    return Operands(x, cond, uncond, omega, 0.0, start, end, o.convention, o.rule, o.with_stats, None, memory)


def _step(module: ModuleType, o: Operands) -> tuple[Tensor | None, ...]:
    return *module.step(o, private=True), o.memory and o.memory.keep


def _stats(module: ModuleType, o: Operands) -> tuple[Tensor | None, ...]:
    return (module.stats(o, private=True),)


def _backward(module: ModuleType, o: Operands) -> tuple[Tensor | None, ...]:
    gradients = torch.empty_like(o.cond), torch.empty_like(o.cond), o.cond.new_empty(len(o.cond), dtype=torch.float32)
    module.backward(o, gradients)
    return gradients


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """Up to rounding. What is not finite in the reference, as under a schedule that has diverged, shows nothing."""
    tolerance, actual, expected = max(2 * torch.finfo(actual.dtype).eps, 1e-3), actual.float(), expected.float()
    size = float(expected.norm())
    return not math.isfinite(size) or float((actual - expected).norm()) <= tolerance * size


@torch.no_grad()
def _tried(work: Callable[[ModuleType, Operands], tuple[Tensor | None, ...]], o: Operands, kind: Hashable) -> Any:
    name, reference = kernels_for(o.cond), MODULES[REFERENCE]
    if o.cond.is_cuda and torch.cuda.is_current_stream_capturing():  # where nothing can be read back
        return MODULES[name]
    expected = work(reference, _small(o))
    try:
        pairs = zip(work(MODULES[name], _small(o)), expected, strict=True)
        fault = "" if all(_agree(a, b) for a, b in pairs if a is not None and b is not None) else "its result is wrong"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        fault = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
    if fault and fault not in _warned:
        _warned.add(fault)
        warnings.warn(
            f"fastguide is using plain PyTorch on {o.cond.device}, which is slower, since its {name} back end failed "
            f"({fault}). It needs {BACKENDS[name].needs}",
            stacklevel=2,
        )
    module = _chosen[kind] = reference if fault else MODULES[name]
    return module


def step(o: Operands, private: bool = False) -> tuple[Tensor, Tensor | None]:
    _, cond, _, omega, _, _, _, _, rule, with_stats, _, memory = o
    checks = memory and bool(memory.forecast)
    kind = (
        cond.device,
        cond.dtype,
        type(omega) is Network and omega.architecture,
        rule and rule.name,
        with_stats,
        checks,
    )
    return (_chosen.get(kind) or _tried(_step, o, kind)).step(o, private)


def stats(o: Operands, private: bool = False) -> Tensor:
    kind = o.cond.device, o.cond.dtype, "stats"
    return (_chosen.get(kind) or _tried(_stats, o, kind)).stats(o, private)


def backward(o: Operands, gradients: Gradients) -> None:
    kind = o.cond.device, o.cond.dtype, "backward"
    (_chosen.get(kind) or _tried(_backward, o, kind)).backward(o, gradients)
