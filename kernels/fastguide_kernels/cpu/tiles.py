"""Latents of any strides and length, as the dense tiles that the loops take.

A dense latent is read where it lies. A strided one, and the last few elements of a sample, go through a buffer that
stays in the core's cache, so memory is still crossed once.
"""

import functools
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from fastguide_kernels.cpu.lanes import LANES
from fastguide_kernels.cpu.native import at, compiled, copy_bytes, invoke, stack
from fastguide_kernels.cpu.passes import KEEP, OUT, SLOTS

TILE = 4096
MAX_RANK = 64  # every dimension that is left has two elements or more
BUFFER_BYTES = 4 * TILE
ALL_BUFFERS, _ADDRESSES = SLOTS * BUFFER_BYTES, 8 * SLOTS

# What follows from shapes, strides and dtypes. Strides are in bytes.
LAYOUT = np.dtype(
    [
        ("rank", "i8"),
        ("sizes", "i8", MAX_RANK),
        ("itemsize", "i8", SLOTS),
        ("dense", "i8", SLOTS),
        ("row", "i8", SLOTS),
        ("strides", "i8", SLOTS * MAX_RANK),
    ]
)
# One loop over one sample. Bit k of `slots` says that the loop uses the latent in slot k.
PASS = np.dtype([(name, "i8") for name in ("layout", "latents", "sample", "loop", "slots", "weights", "buffers")])


@register_jitable
def _move(layout: Any, slot: int, row: int, first: int, count: int, buffer: int, writes: bool) -> None:
    """Copies the elements from `first` on into `buffer`, or out of it, one run of the fastest dimension at a time."""
    itemsize, stride = layout.itemsize[slot], layout.strides[slot * MAX_RANK]
    while count:
        address, index = row, first
        for dim in range(layout.rank):
            address += index % layout.sizes[dim] * layout.strides[slot * MAX_RANK + dim]
            index //= layout.sizes[dim]
        run = min(count, layout.sizes[0] - first % layout.sizes[0])
        source, source_step, target, target_step = (
            (buffer, itemsize, address, stride) if writes else (address, stride, buffer, itemsize)
        )
        if stride == itemsize:
            copy_bytes(target, source, run * itemsize)
        elif itemsize == 4:
            for k in range(run):
                copy_bytes(target + k * target_step, source + k * source_step, 4)
        else:
            for k in range(run):
                copy_bytes(target + k * target_step, source + k * source_step, 2)
        first, count, buffer = first + run, count - run, buffer + run * itemsize


def stream(address: int, first: int, last: int, sums: int) -> None:
    """Runs the `PASS` at `address` over the elements from `first` to `last`."""
    task = at(address, PASS)
    layout, latents = at(task.layout, LAYOUT), at(task.latents, np.int64)
    buffers, addresses = task.buffers, stack(_ADDRESSES)
    tile = at(addresses, np.int64)
    while first < last:
        count = min(last - first, TILE)
        count -= count % LANES if count > LANES else 0
        for writing in range(2):  # what is read is buffered before the loop, and what is written after it
            for slot in range(SLOTS):
                if not task.slots >> slot & 1:
                    continue
                row, buffer = latents[slot] + task.sample * layout.row[slot], buffers + slot * BUFFER_BYTES
                if layout.dense[slot] and count >= LANES:
                    tile[slot] = row + first * layout.itemsize[slot]
                    continue
                tile[slot] = buffer
                if writing == (slot == OUT or slot == KEEP):  # noqa: SIM109
                    if not writing:
                        for k in range(LANES):
                            at(buffer, np.int32)[k] = 0
                    _move(layout, slot, row, first, count, buffer, writing == 1)
            if not writing:
                invoke(task.loop, addresses, count, task.weights, sums)
        first += count


@functools.cache
def stream_address() -> int:
    return compiled(stream, types.void(*[types.int64] * 4))
