"""The threads of a step are those of PyTorch's own OpenMP runtime.

They are still awake after the model's last operation, and a second pool, such as Numba's, would have to fight them for
the cores. A build of PyTorch without `GOMP_parallel` gets one thread.
"""

import ctypes
import threading

import torch

import fastguide_kernels

PARALLEL: int = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value or 0
MIN_ELEMENTS = 1 << 16


class _Scratch(threading.local):
    memory = ctypes.create_string_buffer(0)


_scratch = _Scratch()


def scratch(size: int) -> int:
    """The address of at least `size` bytes that only the calling thread uses. A thread's stack may be too small."""
    if len(_scratch.memory) < size:
        _scratch.memory = ctypes.create_string_buffer(size)
    return ctypes.addressof(_scratch.memory)


def count_for(elements: int) -> int:
    """All of PyTorch's threads or one, since OpenMP ends those that a team leaves out."""
    return torch.get_num_threads() if elements >= MIN_ELEMENTS and PARALLEL and not fastguide_kernels.forked else 1
