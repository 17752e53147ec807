"""The few things that the processes of one run do together. With one process each is the identity."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def join(device: torch.device) -> torch.device:
    """Joins the process group of `accelerate launch` or `torchrun`, if there is one. Returns this process's device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return device
    from accelerate import PartialState

    state = PartialState(cpu=device.type == "cpu")
    return device if device.type == "cpu" else state.device


def default_device() -> torch.device:
    """This process's accelerator, or else the CPU."""
    return join(torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"))


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def mean(value: Tensor) -> Tensor:
    if count() == 1:
        return value
    value = value / count()
    dist.all_reduce(value)
    return value


def gather(value: T) -> list[T]:
    """Every process's `value`, by rank."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def on_first(action: Callable[[], T]) -> T:
    """Runs `action` in the first process. All get its result, or its error."""
    if count() == 1:
        return action()
    try:
        outcome: T | Exception | None = action() if rank() == 0 else None
    except Exception as error:
        outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome  # type: ignore[return-value]
