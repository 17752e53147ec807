"""Memory for large results.

The C library hands large blocks back to the system at once, so each result would be fresh memory, and faulting it in
takes longer than the step. A sampling loop frees one latent for each that it makes, so the last one freed is kept for
the next. The system may take its pages back whenever it needs them.
"""

import contextlib
import mmap
import sys
import weakref
from collections import deque

import torch
from torch import Tensor

LARGE = 32 << 20  # bytes. The C library reuses smaller blocks itself.
HUGE_PAGE = 2 << 20
_spare: deque[mmap.mmap] = deque(maxlen=1)


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(OSError, AttributeError):  # the kernel or Python, as conda's, may be built without it
        block.madvise(getattr(mmap, advice))


def _release(block: mmap.mmap) -> None:
    _advise(block, "MADV_FREE")
    _spare.append(block)


def _block(size: int) -> mmap.mmap:
    with contextlib.suppress(IndexError):
        if len(block := _spare.pop()) == size:
            return block
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    _advise(block, "MADV_HUGEPAGE")
    return block


def empty_like(like: Tensor) -> Tensor:
    result = torch.empty_like(like)
    if result.nbytes < LARGE or sys.platform != "linux":
        return result
    block = _block(result.nbytes + -result.nbytes % HUGE_PAGE)
    lease = memoryview(block)[: result.nbytes]  # which lives as long as the storage, and so as any view of it
    weakref.finalize(lease, _release, block).atexit = False
    return result.set_(torch.frombuffer(lease, dtype=torch.uint8).untyped_storage(), 0, result.shape, result.stride())
