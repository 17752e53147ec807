"""What the CPU back end takes from the system: PyTorch's threads, and huge pages."""

import ctypes
import mmap

import torch
from torch import Tensor

import fastguide_kernels

# The threads are those of PyTorch's own OpenMP runtime, which are still awake after the model's last operation. A
# second pool, such as Numba's, would have to fight them for the cores. A build without this call gets one thread.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
PARALLEL: int = ctypes.cast(_parallel, ctypes.c_void_p).value or 0
MIN_THREADED = 1 << 16  # elements
MIN_HUGE = 1 << 23  # bytes

_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def threads_for(elements: int) -> int:
    """All of PyTorch's threads or one, since OpenMP ends those that a team leaves out. None survives a fork."""
    return torch.get_num_threads() if elements >= MIN_THREADED and PARALLEL and not fastguide_kernels.forked else 1


def empty_like(like: Tensor) -> Tensor:
    """A large result is fresh memory, whose faults in 4 KiB pages would take longer than the step."""
    result = torch.empty_like(like)
    if _madvise and (size := result.nbytes) >= MIN_HUGE:
        skipped = -result.data_ptr() % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(result.data_ptr() + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
    return result
