"""The device memory through which the programs of a launch, and the two launches of a step, talk."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor


class Workspace(NamedTuple):
    counters: Tensor  # [B] int32, zero between launches
    partials: Tensor  # each sample's partial sums
    guidance: Tensor  # [B, 2]: each sample's (weight, extra), from `reduce_kernel` to `step_kernel`
    batch: int
    floats: int


def allocate(device: torch.device, batch: int, floats: int) -> Workspace:
    counters = torch.zeros(batch, dtype=torch.int32, device=device)
    partials = torch.empty(floats, dtype=torch.float32, device=device)
    return Workspace(counters, partials, partials.new_empty(2 * batch), batch, floats)


class Pool(threading.local):
    """A workspace for each thread and stream: streams overlap, and threads interleave their launches on one."""

    def __init__(self) -> None:
        self.kept: dict[tuple[int | None, int], Workspace] = {}

    def get(self, device: torch.device, stream: int, batch: int, floats: int) -> Workspace:
        key = device.index, stream
        space = self.kept.get(key)
        if space is None:
            space = self.kept[key] = allocate(device, batch, floats)
        elif space.batch < batch or space.floats < floats:
            space = self.kept[key] = allocate(device, max(batch, space.batch), max(floats, space.floats))
        return space
