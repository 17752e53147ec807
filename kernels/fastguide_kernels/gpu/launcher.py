"""A launch worked out once for each kind of call, so that the next such call only passes pointers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime import driver

from fastguide_kernels.gpu import geometry, workspace
from fastguide_kernels.gpu.jit.backward import backward_kernel
from fastguide_kernels.gpu.jit.reduce import reduce_kernel
from fastguide_kernels.gpu.jit.step import step_kernel
from fastguide_kernels.operands import Architecture
from fastguide_kernels.strides import Strides, coalesce

# A step that checks a forecast takes other numbers, and so has launchers of its own.
KERNELS = {"step": step_kernel, "check": step_kernel, "reduce": reduce_kernel, "backward": backward_kernel}

# Calling a compiled kernel directly skips Triton's dispatch, which is most of the host's time. It is not a documented
# interface, so it is kept to the versions on which tests/kernels/test_compile.py has passed. ROCm also specialises
# on the size of each allocation, which the key of a compiled kernel does not hold here.
RELAUNCH = triton.__version__.startswith(("3.6.", "3.8.", "3.9.")) and torch.version.hip is None

# Stands in for the multiprocessor count in the interpreter, where it makes a few programs share each sample.
INTERPRETER_PROCESSORS = 4

NO_NETWORK = Architecture(0)

_pool = workspace.Pool()


class Launcher:
    """One kernel with its grid and every argument that follows from shapes and strides."""

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        shape: tuple[int, ...],
        strides: tuple[Strides | None, ...],
        scalar_strides: tuple[int, ...],
        leans: bool,
        rule: str = "",
        network: Architecture = NO_NETWORK,
        embedding_stride: int = 0,
    ) -> None:
        self.kernel, self.device, self.batch = kernel, device, shape[0]
        self.on_gpu = device.type == "cuda"
        size = math.prod(shape[1:])
        learned = network is not NO_NETWORK
        self.warps = 8 if learned else 4  # one program ends the network alone, and more warps keep more loads in flight
        processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if self.on_gpu else INTERPRETER_PROCESSORS
        )
        chunks = geometry.chunk_count(self.batch, size, self.warps, processors)
        scratch = geometry.scratch_floats(chunks, learned, bool(rule))
        self.programs, self.floats = self.batch * chunks, self.batch * scratch
        # With earlier velocities there are twice the latents to hold in registers.
        block = self.warps * geometry.ELEMENTS_PER_WARP // (2 if len(strides) > 5 else 1)
        sizes, steps = coalesce(shape, strides)
        # Without the slowest size, dense latents of one layout share a kernel at every size.
        inner = tuple(sizes[:-1])
        spec = geometry.Spec(block, inner, tuple(steps), scalar_strides, leans, rule, embedding_stride, *network)
        # A lone sample's stride is arbitrary, and an odd one would cost the 16-byte loads.
        rows = tuple(latent[0] if latent and self.batch > 1 else 0 for latent in strides)
        self.fixed = size, rows, chunks, scratch, spec
        self.compiled: dict[tuple[Any, ...], tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def stream(self) -> int:
        return driver.active.get_current_stream(self.device.index) if self.on_gpu else 0

    def workspace(self, private: bool) -> workspace.Workspace:
        """A CUDA graph gets memory of its own, since it may be replayed on any stream, beside any other work."""
        if private or (self.on_gpu and torch.cuda.is_current_stream_capturing()):
            return workspace.allocate(self.device, self.batch, self.floats)
        return _pool.get(self.device, self.stream(), self.batch, self.floats)

    def launch(self, tensors: tuple[Tensor | None, ...], numbers: tuple[Any, ...]) -> None:
        """`numbers` are floats, or tuples of them, whose structure must follow from the strides and the tensors."""
        if self.on_gpu and torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.launch(tensors, numbers)
        # Every integer is fixed, so dtypes and alignment are all that is left for Triton to specialise on.
        pointers: list[int | None] = []
        kinds: list[Any] = []
        for tensor in tensors:
            if tensor is None:
                pointers.append(None)
                kinds.append(None)
            else:
                pointers.append(pointer := tensor.data_ptr())
                kinds.append((tensor.dtype,) if pointer & 15 else tensor.dtype)
        if known := self.compiled.get(key := tuple(kinds)):
            run, handles = known
            run(self.programs, 1, 1, self.stream(), *handles, *pointers, *numbers, *self.fixed)
        elif (compiled := self.dispatch(tensors, numbers)) and RELAUNCH:  # the interpreter returns nothing
            no_hooks = None, None, None
            self.compiled[key] = compiled.run, (compiled.function, compiled.packed_metadata, *no_hooks)

    def dispatch(self, tensors: tuple[Tensor | None, ...], numbers: tuple[Any, ...]) -> Any:
        return self.kernel[(self.programs,)](
            *tensors, *numbers, *self.fixed, num_warps=self.warps, enable_fp_fusion=True
        )


@functools.lru_cache(maxsize=1024)
def launcher_for(name: str, *arguments: Any) -> Launcher:
    """Kernels go by name here because hashing one takes a lock."""
    return Launcher(KERNELS[name], *arguments)
