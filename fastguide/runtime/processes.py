"""The few things that the processes of one run do together. With one process each is the identity.

accelerate does the work, and is imported only where there are several.
"""

import datetime
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastguide.runtime.extras import require

# One process may encode a data set or finish its share of an evaluation for hours while the others wait. NCCL's own
# limit is ten minutes. A process that dies keeps nobody waiting, since the launcher then ends the rest.
PATIENCE = datetime.timedelta(days=1)


def _state(**options: Any) -> Any:
    from accelerate import PartialState

    return PartialState(**options)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def join(device: torch.device) -> torch.device:
    """Joins the process group of `accelerate launch` or `torchrun`, if there is one. Returns this process's device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 == count():
        return device
    require("distributed")
    state = _state(cpu=device.type == "cpu", timeout=PATIENCE)
    if state.num_processes != count():  # accelerate would leave each process's gradients its own
        raise ValueError("accelerate cannot join this process group: start it with accelerate launch or torchrun")
    return device if device.type == "cpu" else state.device


def default_device() -> torch.device:
    """This process's accelerator, or else the CPU."""
    return join(torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"))


def mean(value: Tensor) -> Tensor:
    if count() == 1:
        return value
    from accelerate.utils import reduce

    return reduce(value, "mean")


def gather[T](value: T) -> list[T]:
    """Every process's `value`, by rank."""
    if count() == 1:
        return [value]
    from accelerate.utils import gather_object

    return gather_object([value])


def wait() -> None:
    """Returns once every process has come this far."""
    if count() > 1:
        _state().wait_for_everyone()


def on_first[T](action: Callable[[], T]) -> T:
    """Runs `action` in the first process. All get its result, or its error."""
    if count() == 1:
        return action()
    from accelerate.utils import broadcast_object_list

    try:
        outcome: Any = action() if rank() == 0 else None
    except Exception as error:
        outcome = error
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
