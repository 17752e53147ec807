"""Any deterministic scheduler as a matrix, found by running a copy of it on unit vectors."""

import copy
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastguide.pipelines.batches import parameter_names
from fastguide.pipelines.solver import Handover
from fastguide.plans.course import Array

TRIALS = 16  # random inputs on which the matrix must give what the scheduler does
KEPT = 64
_known: dict[Hashable, tuple[Array, Array]] = {}


def _cannot(scheduler: Any, reason: str) -> ValueError:
    return ValueError(f"a plan cannot jump along {type(scheduler).__name__} as it is set up here: {reason}")


def _on_host(scheduler: Any) -> Any:
    twin = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        vars(twin)[name] = (
            value.cpu() if isinstance(value, Tensor) else copy.copy(value) if type(value) is list else value
        )
    return twin


def _replay(twin: Any, first: int, steps: int, options: dict[str, Any]) -> tuple[Array, Array]:
    # Input 0 is the first state, and input k + 1 is output k. Each has a unit vector, a zero, and the trials.
    trials = 3 * torch.randn(steps + 1, TRIALS, generator=torch.Generator().manual_seed(0))
    inputs = torch.cat([torch.eye(steps + 1), torch.zeros(steps + 1, 1), trials], dim=1)[:, None, None, None]
    if "generator" in parameter_names(type(twin).step):
        options = options | {"generator": torch.Generator()}
    if hasattr(twin, "set_begin_index"):
        twin.set_begin_index(first)
    states, scales = [inputs[0]], []
    for output, timestep in zip(inputs[1:], twin.timesteps[first:], strict=True):
        one = torch.ones(1, 1, 1, 1)
        scales.append(float(twin.scale_model_input(one, timestep)) if hasattr(twin, "scale_model_input") else 1.0)
        states.append(twin.step(model_output=output, timestep=timestep, sample=states[-1], **options)[0])
    matrix, zero, tried = torch.cat(states).flatten(1).double().split([steps + 1, 1, TRIALS], dim=1)
    if zero.any():
        raise _cannot(
            twin, "it adds noise at each step. Use a sampler that does not, such as Euler, DDIM or DPM-Solver"
        )
    if not (tried - matrix @ trials.double()).norm() <= 1e-3 * tried.norm():
        raise _cannot(twin, "its step is not linear. Switch off clip_sample and thresholding")
    return matrix.numpy(), np.array(scales)


def solver_matrix(handover: Handover, first: int, steps: int) -> tuple[Array, Array]:
    """`Course.solver`, for the outputs as the scheduler takes them, and `Course.scales`.

    The scheduler must not have taken a step yet. This waits for the device once.
    """
    scheduler, names = handover.scheduler, parameter_names(type(handover.scheduler).step)
    given = dict(zip(names, handover.args, strict=False)) | handover.kwargs
    options = {k: v for k, v in given.items() if k not in ("model_output", "timestep", "sample", "generator")}
    if not {"model_output", "timestep", "sample"} <= set(given):
        raise _cannot(scheduler, "its step does not take a model_output, a timestep and a sample")
    if changing := [name for name, value in options.items() if isinstance(value, Tensor)]:
        raise _cannot(scheduler, f"each step takes its own {changing[0]}")
    twin = _on_host(scheduler)
    grids = (tuple(torch.as_tensor(vars(twin).get(name, ())).tolist()) for name in ("timesteps", "sigmas"))
    key = type(twin), repr(dict(twin.config)), repr(options), first, *grids
    if (found := _known.get(key)) is None:
        if len(_known) >= KEPT:
            _known.clear()
        found = _known[key] = _replay(twin, first, steps, options)
    return found
