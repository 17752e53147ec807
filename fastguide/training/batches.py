"""Training data as a function of (seed, step, rank), so that a resumed run needs no loader or random state.

Items are always chosen at random: evenly spaced or first items would follow the order in which a data set was written.
"""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fastguide.runtime import processes
from fastguide.sampling.flow import Cond, map_cond

Batches = Iterator[tuple[Tensor, Cond]]


def step_rng(seed: int, step: int, purpose: int) -> np.random.Generator:
    return np.random.default_rng([seed, step, processes.rank(), purpose])


def _ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """A thread reads the next batch while the caller works on this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def load(dataset: Any, indices: Iterable[list[int]], device: torch.device) -> Batches:
    """The items at each list of `indices` as one batch on `device`, with fp32 latents.

    Only a data set that sets `load_ahead` is read from another thread, which an open database, say, would refuse.
    """
    batches = iter(DataLoader(dataset, batch_sampler=indices, generator=torch.Generator()))
    for batch in _ahead(batches) if getattr(dataset, "load_ahead", False) else batches:
        if not isinstance(batch, list) or len(batch) != 2 or not isinstance(batch[0], Tensor):
            raise TypeError("each item of the dataset must be a pair (latent, cond)")
        latents, cond = batch
        if not latents.is_floating_point():
            raise TypeError(f"the dataset's latents are {latents.dtype}: they must be floating-point")
        if not isinstance(cond, Tensor | dict):
            raise TypeError("the dataset's conds must be tensors or dicts of tensors: encode text first")
        yield latents.to(device, torch.float32), map_cond(lambda value: value.to(device), cond)


def random_batches(dataset: Any, size: int, seed: int, steps: range, device: torch.device) -> Batches:
    """The processes' batches run through one shuffle of the data after another, so no item comes twice before all."""
    length, rank, count = len(dataset), processes.rank(), processes.count()

    @functools.lru_cache(1)
    def shuffle(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch, 0, 0]).permutation(length)

    def indices(step: int) -> list[int]:
        first = (step * count + rank) * size
        return [int(shuffle(place // length)[place % length]) for place in range(first, first + size)]

    return load(dataset, map(indices, steps), device)


def subset(dataset: Any, size: int, device: torch.device, limit: int | None = None) -> Batches:
    """The data set once, or a random `limit` of its items: the same ones in every call and process."""
    chosen = np.random.default_rng(0).permutation(len(dataset))[:limit]
    return load(dataset, (chosen[first : first + size].tolist() for first in range(0, len(chosen), size)), device)
