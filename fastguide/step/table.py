"""The table of back ends, and the choice among them."""

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_compiling


class Backend(NamedTuple):
    module: str  # with `step`, `stats` and `backward`
    package: str  # that it needs
    takes: Callable[[Tensor], bool]
    advice: str = ""  # for tensors that it does not take
    needs: str = ""  # of the machine


def _interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


AUTO, REFERENCE = "auto", "torch"
BACKENDS = {
    "triton": Backend(
        "fastguide_kernels.gpu.launch",
        "triton",
        lambda x: x.is_cuda or (x.is_cpu and (is_compiling() or _interpreting())),
        "move them to a GPU, or set TRITON_INTERPRET=1 before Triton is imported",
        "a C compiler (gcc, or one that CC names), Python's headers, and a GPU of compute capability 7.0 or more",
    ),
    "cpu": Backend(
        "fastguide_kernels.cpu.launch",
        "numba",
        lambda x: x.is_cpu,
        "move them to the CPU",
        "a Numba that is as new as NumPy (pip install -U numba), and on x86 a CPU with F16C",
    ),
    REFERENCE: Backend("fastguide_kernels.reference.step", "torch", lambda x: True),
}
INSTALLED = {name: importlib.util.find_spec(backend.package) is not None for name, backend in BACKENDS.items()}


class _Modules(dict[str, ModuleType]):
    """Triton and Numba are imported by the first step that needs them."""

    def __missing__(self, name: str) -> ModuleType:
        module = self[name] = importlib.import_module("fastguide.step.auto" if name == AUTO else BACKENDS[name].module)
        return module


MODULES = _Modules()


def kernels_for(x: Tensor) -> str:
    return "triton" if x.is_cuda else "cpu"


def choose(name: str, x: Tensor) -> str:
    """The key in `MODULES` for a step on `x`. In compiled code on a CPU, Inductor fuses the reference itself."""
    if name == AUTO:
        if not (INSTALLED["triton"] if x.is_cuda else x.is_cpu and INSTALLED["cpu"] and not is_compiling()):
            return REFERENCE
    elif (backend := BACKENDS.get(name)) is None:
        raise ValueError(f"backend must be one of auto, {', '.join(BACKENDS)}, got {name!r}")
    elif not INSTALLED[name]:
        raise ValueError(f'backend="{name}" needs {backend.package}: pip install it, or pass backend="auto"')
    elif not backend.takes(x):
        raise ValueError(f'backend="{name}" got tensors on {x.device}: pass backend="auto", {backend.advice}')
    return name if x.numel() else REFERENCE
