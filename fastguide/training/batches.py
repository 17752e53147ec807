"""Training data as a function of (seed, step, rank), so that a resumed run needs no loader or random state."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fastguide.runtime import processes
from fastguide.sampling.flow import Cond, map_cond


def step_rng(seed: int, step: int, purpose: int) -> np.random.Generator:
    return np.random.default_rng([seed, step, processes.rank(), purpose])


def load(dataset: Any, indices: Iterable[list[int]], device: torch.device) -> Iterator[tuple[Tensor, Cond]]:
    """The items at each list of `indices` as one batch on `device`, with fp32 latents."""
    for batch in DataLoader(dataset, batch_sampler=indices, generator=torch.Generator()):
        if not isinstance(batch, list) or len(batch) != 2 or not isinstance(batch[0], Tensor):
            raise TypeError("each item of the dataset must be a pair (latent, cond)")
        latents, cond = batch
        if not latents.is_floating_point():
            raise TypeError(f"the dataset's latents are {latents.dtype}: they must be floating-point")
        if not isinstance(cond, Tensor | dict):
            raise TypeError("the dataset's conds must be tensors or dicts of tensors: encode text first")
        yield latents.to(device, torch.float32), map_cond(lambda value: value.to(device), cond)


def random_batches(
    dataset: Any, size: int, seed: int, steps: range, device: torch.device
) -> Iterator[tuple[Tensor, Cond]]:
    """Independent draws with replacement, as in algorithm 1."""
    return load(dataset, (step_rng(seed, step, 0).integers(len(dataset), size=size).tolist() for step in steps), device)


def in_order(dataset: Any, size: int, device: torch.device, limit: int | None = None) -> Iterator[tuple[Tensor, Cond]]:
    """The data set once, or `limit` items spread evenly over it."""
    chosen = np.linspace(0, len(dataset) - 1, min(len(dataset), limit or len(dataset))).round().astype(int)
    return load(dataset, (chosen[first : first + size].tolist() for first in range(0, len(chosen), size)), device)
