"""The table of back ends, and the choice among them."""

import importlib
import importlib.util
import warnings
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


def _interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


REFERENCE = "torch"
BACKENDS = {
    "triton": Backend(
        "fastguide_kernels.gpu.launch",
        "triton",
        lambda x: x.is_cuda or (x.is_cpu and (is_compiling() or _interpreting())),
        "move them to a GPU, or set TRITON_INTERPRET=1 before Triton is imported",
    ),
    "cpu": Backend("fastguide_kernels.cpu.launch", "numba", lambda x: x.is_cpu, "move them to the CPU"),
    REFERENCE: Backend("fastguide_kernels.reference.step", "torch", lambda x: True),
}
INSTALLED = {name: importlib.util.find_spec(backend.package) is not None for name, backend in BACKENDS.items()}


class _Modules(dict[str, ModuleType]):
    """Triton and Numba are imported by the first step that needs them."""

    def __missing__(self, name: str) -> ModuleType:
        module = self[name] = importlib.import_module(BACKENDS[name].module)
        return module


MODULES = _Modules()


def _cpu_loads() -> bool:
    """Numba refuses to load beside a NumPy that is newer than itself, which must not stop a step."""
    try:
        MODULES["cpu"]
    except ImportError as error:
        warnings.warn(f"fastguide is using plain PyTorch on the CPU, which is slower: {error}", stacklevel=4)
        INSTALLED["cpu"] = False
    return INSTALLED["cpu"]


def choose(name: str, x: Tensor) -> str:
    """The back end that runs a step on `x`. In compiled code on a CPU, Inductor fuses the reference itself."""
    if name == "auto":
        if x.is_cuda:
            name = "triton" if INSTALLED["triton"] else REFERENCE
        elif x.is_cpu and not is_compiling() and INSTALLED["cpu"] and ("cpu" in MODULES or _cpu_loads()):
            name = "cpu"
        else:
            return REFERENCE
    elif (backend := BACKENDS.get(name)) is None:
        raise ValueError(f"backend must be one of auto, {', '.join(BACKENDS)}, got {name!r}")
    elif not INSTALLED[name]:
        raise ValueError(f'backend="{name}" needs {backend.package}: pip install it, or pass backend="auto"')
    elif not backend.takes(x):
        raise ValueError(f'backend="{name}" got tensors on {x.device}: pass backend="auto", {backend.advice}')
    return name if x.numel() else REFERENCE
