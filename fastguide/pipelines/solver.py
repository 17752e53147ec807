"""A diffusers scheduler as a grid of times, and as the step from one state to the next."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastguide.pipelines.batches import parameter_names
from fastguide.pipelines.request import Request
from fastguide.sampling.stepper import Stepper
from fastguide.sampling.weights import Omega


def _setting(scheduler: Any, name: str) -> Any:
    return getattr(scheduler, "config", {}).get(name)


def _noise_levels(scheduler: Any) -> tuple[list[float], bool] | None:
    """The sigma at each timestep and after the last, and whether they are variance-exploding and not a flow's."""
    parts, count = scheduler.__dict__, len(scheduler.timesteps)
    if parts.get("sigmas") is not None and len(parts["sigmas"]) >= count and "sigmas_interpol" not in parts:
        sigmas = [*torch.as_tensor(parts["sigmas"]).tolist(), 0.0][: count + 1]
        if not all(map(math.isfinite, sigmas)):
            raise ValueError(f"the scheduler's sigmas are not finite: {sigmas}. Try more steps, or other sigmas")
        flow = _setting(scheduler, "use_flow_sigmas") or not (
            "alphas_cumprod" in parts or _setting(scheduler, "sigma_data")
        )
        return sigmas, not flow or max(sigmas) > 1
    if "alphas_cumprod" not in parts:
        return None
    table = parts["alphas_cumprod"].tolist()
    alphas = np.interp(scheduler.timesteps.tolist(), range(len(table)), table).clip(1e-30, 1)
    return [*np.sqrt((1 - alphas) / alphas).tolist(), 0.0], True


def view_position(scheduler: Any, timestep: Any) -> int | None:
    """Where `timestep` stands among the scheduler's, if it is a view of them, as a loop over them gives."""
    grid = scheduler.timesteps
    if not (isinstance(timestep, Tensor) and isinstance(grid, Tensor)):
        return None
    if timestep.untyped_storage().data_ptr() != grid.untyped_storage().data_ptr():
        return None
    return int(timestep.storage_offset() - grid.storage_offset()) // max(grid.stride(0), 1)


def position(scheduler: Any, timestep: Any) -> int | None:
    """Where a loop that starts with `timestep` starts, if that can be told. This may wait for the device."""
    if (begin := getattr(scheduler, "begin_index", None)) is not None:
        return int(begin)
    if (index := view_position(scheduler, timestep)) is not None or not isinstance(timestep, Tensor | float | int):
        return index
    grid, value = torch.as_tensor(scheduler.timesteps).tolist(), float(torch.as_tensor(timestep).max())
    return grid.index(value) if value in grid else None


def make_stepper(scheduler: Any, first: int, request: Request, omega: Omega | None, record: bool) -> Stepper:
    """For the steps from the scheduler's timestep number `first` on."""
    levels, name = _noise_levels(scheduler), type(scheduler).__name__
    if request.learned and (levels is None or levels[1]):
        raise ValueError(f"a learned schedule needs flow-matching sigmas, which this {name} does not use")
    if levels is None and request.timed:
        raise ValueError(f"a schedule needs each step's noise level, which {name} does not give: pass a number")
    sigmas, exploding = levels or ([1.0] * (len(scheduler.timesteps) + 1), False)
    grid = {"times" if _setting(scheduler, "invert_sigmas") else "sigmas": sigmas[first:]}
    return Stepper(omega=omega, rule=request.rule, variance_exploding=exploding, record=record, **grid)  # type: ignore[arg-type]


class Handover(NamedTuple):
    """A call that the pipeline makes of `scheduler.step`."""

    scheduler: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def _get(self, name: str, default_place: int) -> Any:
        names = parameter_names(type(self.scheduler).step)
        place = names.index(name) if name in names else default_place
        return self.args[place] if place < len(self.args) else self.kwargs.get(name)

    @property
    def prediction(self) -> Any:
        return self._get("model_output", 0)

    @property
    def timestep(self) -> Any:
        return self._get("timestep", 1)

    @property
    def sample(self) -> Any:
        return self._get("sample", 2)

    @property
    def is_euler(self) -> bool:
        """Whether the scheduler would only add the prediction, times the change in sigma."""
        others = (value for name, value in self.kwargs.items() if name not in _HARMLESS)
        plain = len(self.args) <= 3 and all(value is None for value in others)
        deterministic = not _setting(self.scheduler, "stochastic_sampling")
        return type(self.scheduler).__name__ == "FlowMatchEulerDiscreteScheduler" and deterministic and plain

    def run(self, convert: Callable[[Any], Any]) -> Any:
        """The scheduler's own step."""
        return self.scheduler.step(*map(convert, self.args), **{k: convert(v) for k, v in self.kwargs.items()})

    def answer(self, state: Tensor, next_position: int) -> Any:
        """Gives the pipeline `state` in place of the scheduler's, and moves the scheduler on as its own step would."""
        from diffusers.schedulers.scheduling_utils import SchedulerOutput

        self.scheduler._step_index = next_position
        return SchedulerOutput(prev_sample=state) if self.kwargs.get("return_dict", True) else (state,)


_HARMLESS = ("model_output", "timestep", "sample", "return_dict", "generator")
