"""A diffusers scheduler as a grid of times, and the calls of its step."""

import copy
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastguide.hosts.diffusers.model_call import parameter_names
from fastguide.plans.course import Array, Unplannable
from fastguide.plans.dry_run import LinearPart, linear_part
from fastguide.sampling.coefficients import Predicts
from fastguide.sampling.grid import Grid, make_grid
from fastguide.sampling.guidance import Guidance
from fastguide.sampling.step import Step

_OPERANDS = ("model_output", "timestep", "sample")
_HARMLESS = (*_OPERANDS, "return_dict", "generator")
KEPT_DRY_RUNS = 64
_dry_runs: dict[Hashable, tuple[LinearPart, Array]] = {}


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


def grid_of(scheduler: Any, first: int, guidance: Guidance) -> tuple[Grid, Predicts]:
    """The steps from the scheduler's timestep number `first` on, and what it takes the model to predict."""
    levels, name = _noise_levels(scheduler), type(scheduler).__name__
    if guidance.learned and (levels is None or levels[1]):
        raise ValueError(f"a learned schedule needs flow-matching sigmas, which this {name} does not use")
    if levels is None and guidance.timed:
        raise ValueError(f"a schedule needs each step's noise level, which {name} does not give: pass a number")
    sigmas, exploding = levels or ([1.0] * (len(scheduler.timesteps) + 1), False)
    if _setting(scheduler, "invert_sigmas"):
        return make_grid(sigmas[first:], None), "velocity"
    predicts: Any = (_setting(scheduler, "prediction_type") or "epsilon") if exploding else "flow"
    return make_grid(None, sigmas[first:], exploding), predicts


def _diffusers_step(scheduler: Any) -> Any:
    """The step that diffusers wrote for it, without what a subclass or a wrapper adds, or else its own."""
    kinds: Iterator[Any] = (
        kind for kind in type(scheduler).__mro__ if kind.__module__.startswith("diffusers.") and "step" in vars(kind)
    )
    return inspect.unwrap(next(kinds, type(scheduler)).step)


@functools.lru_cache(64)
def _step_names(kind: type) -> list[str]:
    """Those of the nearest `step` that does not only hand its arguments on."""
    steps = (vars(base)["step"] for base in kind.__mro__ if "step" in vars(base))
    return next((names for step in steps if len(names := parameter_names(step)) >= 3), list(_OPERANDS))


class SchedulerCall(NamedTuple):
    """A call that the pipeline makes of `scheduler.step`."""

    scheduler: Any
    arguments: dict[str, Any]
    positional: int

    @classmethod
    def of(cls, scheduler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "SchedulerCall":
        names = itertools.chain(_step_names(scheduler.__class__), map(str, itertools.count()))
        return cls(scheduler, dict(zip(names, args, strict=False)) | kwargs, len(args))

    @property
    def prediction(self) -> Any:
        return self.arguments[self._prediction_name]

    @property
    def _prediction_name(self) -> str:
        return "model_output" if "model_output" in self.arguments else next(iter(self.arguments))

    @property
    def timestep(self) -> Any:
        return self.arguments.get("timestep")

    @property
    def sample(self) -> Any:
        return self.arguments.get("sample")

    @property
    def sign(self) -> float:
        """With a timestep for each token, the flow scheduler takes the opposite velocity."""
        return 1.0 if self.arguments.get("per_token_timesteps") is None else -1.0

    def converted(self, convert: Callable[[Any], Any]) -> "SchedulerCall":
        return SchedulerCall(self.scheduler, {k: convert(v) for k, v in self.arguments.items()}, self.positional)

    def with_prediction(self, prediction: Tensor) -> "SchedulerCall":
        return self._replace(arguments=self.arguments | {self._prediction_name: prediction})

    def run(self) -> Any:
        items = list(self.arguments.items())
        return self.scheduler.step(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))

    def is_euler(self, here: int) -> bool:
        """Whether it would run the flow scheduler's very own step number `here`, which only adds a multiple."""
        scheduler = self.scheduler
        code = getattr(type(scheduler).step, "__code__", None)
        if getattr(code, "co_qualname", "") != "FlowMatchEulerDiscreteScheduler.step" or "step" in vars(scheduler):
            return False
        return (
            type(scheduler).step.__module__.startswith("diffusers.")
            and scheduler.step_index in (None, here)
            and (scheduler.step_index is not None or position(scheduler, self.timestep) == here)
            and not scheduler.config.stochastic_sampling
            and all(value is None or name in _HARMLESS for name, value in self.arguments.items())
            and self.prediction.shape == self.sample.shape
            and torch.float64 not in (self.prediction.dtype, self.sample.dtype)
        )

    def run_fused(self, step: Step, here: int) -> Any:
        """`run` in one pass, for a call that `is_euler`."""
        x, dtype = self.sample, self.prediction.dtype
        state = step.along(x if x.dtype == dtype else x.float(), self.prediction).to(dtype)
        self.scheduler._step_index = here + 1
        if not self.arguments.get("return_dict", True):
            return (state,)
        return sys.modules[type(self.scheduler).step.__module__].FlowMatchEulerDiscreteSchedulerOutput(state)

    def dry_run(self, first: int, steps: int) -> tuple[LinearPart, Array]:
        """The scheduler's linear part, for outputs as it takes them, and `Course.scales`, from a copy of it.

        It must not have taken a step yet. This waits for the device once.
        """
        if not set(_OPERANDS) <= set(self.arguments):
            raise Unplannable("its scheduler's step does not take a model_output, a timestep and a sample")
        step, twin = _diffusers_step(self.scheduler), copy.copy(self.scheduler)
        for name, value in vars(twin).items():
            vars(twin)[name] = (
                value.cpu() if isinstance(value, Tensor) else copy.copy(value) if type(value) in (list, dict) else value
            )
        names, per_token = parameter_names(step), self.sign < 0
        options = {
            k: v for k, v in self.arguments.items() if k in names and k not in (*_HARMLESS, "per_token_timesteps")
        }
        if changing := [name for name, value in options.items() if isinstance(value, Tensor)]:
            raise Unplannable(f"each step of its scheduler takes its own {changing[0]}")
        scales: list[float] = []

        def loop(state: Tensor, output: Callable[[Tensor], Tensor]) -> Tensor:
            if hasattr(twin, "set_begin_index"):
                twin.set_begin_index(first)
            for timestep in twin.timesteps[first : first + steps]:
                one = torch.ones(1, 1, 1, 1)
                scales.append(float(twin.scale_model_input(one, timestep)) if hasattr(twin, "scale_model_input") else 1)
                tokens = {"per_token_timesteps": timestep.expand(len(state), 1)} if per_token else {}
                state = step(twin, model_output=output(state), timestep=timestep, sample=state, **options, **tokens)[0]
            return state

        grids = (
            tuple(torch.as_tensor(vars(twin).get(name, ())).flatten().tolist()) for name in ("timesteps", "sigmas")
        )
        key = step, repr(dict(getattr(twin, "config", {}))), repr(options), per_token, first, steps, *grids
        if (found := _dry_runs.get(key)) is None:
            if len(_dry_runs) >= KEPT_DRY_RUNS:
                _dry_runs.clear()
            found = _dry_runs[key] = linear_part(loop, steps, 3 if per_token else 4), np.array(scales, float)
        return found
