"""A launch worked out once for each kind of call, so that the next such call only passes pointers."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime import driver

from fastguide_kernels import geometry, workspace
from fastguide_kernels.jit.backward import backward_kernel
from fastguide_kernels.jit.reduce import reduce_kernel
from fastguide_kernels.jit.step import step_kernel
from fastguide_kernels.operands import WIDTH, Architecture

KERNELS = {"step": step_kernel, "reduce": reduce_kernel, "backward": backward_kernel}

# Calling a compiled kernel directly skips Triton's dispatch, but is not a documented interface. These are the
# versions whose source it was checked against. It stays opt-in until `make gpu-check` has passed with it.
RELAUNCH_VERSIONS = ("3.6.", "3.8.")
RELAUNCH = os.environ.get("FASTGUIDE_RELAUNCH") == "1"

# Stands in for the multiprocessor count in the interpreter, where it makes a few programs share each sample.
INTERPRETER_PROCESSORS = 4

NO_NETWORK = Architecture(0)

_pool = workspace.Pool()


class Plan:
    """One kernel with its grid and every argument that follows from shapes and strides."""

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        shape: tuple[int, ...],
        strides: tuple[tuple[int, ...], ...],
        scalar_strides: tuple[int, ...],
        sigmas: bool,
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
        scratch = (9 if rule else 4) * chunks + (2 * WIDTH if learned else 0)
        self.programs, self.floats = self.batch * chunks, self.batch * scratch
        block = self.warps * geometry.ELEMENTS_PER_WARP
        sizes, steps = geometry.coalesce(shape, strides)
        spec = geometry.Spec(block, sizes, steps, scalar_strides, sigmas, rule, embedding_stride, *network)
        # A lone sample's stride is arbitrary, and an odd one would cost the 16-byte loads.
        rows = tuple(latent[0] if self.batch > 1 else 0 for latent in strides)
        self.fixed = size, rows, chunks, scratch, spec
        # ROCm also specialises on the size of each allocation, which the relaunch key does not hold.
        self.may_relaunch = triton.__version__.startswith(RELAUNCH_VERSIONS) and torch.version.hip is None
        self.compiled: dict[tuple[Any, ...], tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def stream(self) -> int:
        return driver.active.get_current_stream(self.device.index) if self.on_gpu else 0

    def workspace(self, private: bool) -> workspace.Workspace:
        """A CUDA graph gets memory of its own, since it may be replayed on any stream, beside any other work."""
        if private or (self.on_gpu and torch.cuda.is_current_stream_capturing()):
            return workspace.allocate(self.device, self.batch, self.floats)
        return _pool.get(self.device, self.stream(), self.batch, self.floats)

    def launch(self, tensors: tuple[Tensor | None, ...], numbers: tuple[float, ...]) -> None:
        if self.on_gpu and torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.launch(tensors, numbers)
        if not (RELAUNCH and self.may_relaunch):
            self._dispatch(tensors, numbers)
            return
        # The plan fixes every integer, so dtypes and alignment are all that is left for Triton to specialise on.
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        key = tuple([p and (t.dtype, p % 16 == 0) for t, p in zip(tensors, pointers, strict=True)])  # type: ignore[union-attr]
        if known := self.compiled.get(key):
            run, handles = known
            run(self.programs, 1, 1, self.stream(), *handles, *pointers, *numbers, *self.fixed)
        elif compiled := self._dispatch(tensors, numbers):  # the interpreter returns nothing
            self.compiled[key] = (
                compiled.run,
                (compiled.function, compiled.packed_metadata, None, None, None),
            )  # no hooks

    def _dispatch(self, tensors: tuple[Tensor | None, ...], numbers: tuple[float, ...]) -> Any:
        return self.kernel[(self.programs,)](*tensors, *numbers, *self.fixed, num_warps=self.warps)


@functools.lru_cache(maxsize=1024)
def plan_for(name: str, *arguments: Any) -> Plan:
    """Kernels go by name here because hashing one takes a lock."""
    return Plan(KERNELS[name], *arguments)
