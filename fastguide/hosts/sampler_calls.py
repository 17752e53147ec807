"""The calls that a sampler in k-diffusion's style makes of its model: `sampler(model, x, sigmas, **options)`."""

import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastguide.hosts.standins import stand_in
from fastguide.plans.course import MAX_STEPS, Unplannable, denoising
from fastguide.plans.dry_run import OwnNoise, linear_part
from fastguide.plans.planner import Planner
from fastguide.sampling.coefficients import recorded_output
from fastguide.sampling.grid import Grid, grid_from_sigmas
from fastguide.sampling.trajectory import Sampler
from fastguide.step.linear import Prediction

# Runs a sampler on the CPU, from a state and with a function from a state and its sigma to the denoised latents.
Rehearsal = Callable[[Tensor, Callable[[Tensor, float], Tensor]], Tensor]
KEPT = 64
SAME_SIGMA = 1e-5  # the relative difference between two ways of computing one in fp32
_known: dict[Hashable, "Calls"] = {}


class Calls(NamedTuple):
    grid: Grid  # with a step for each call of the model
    sampler: Sampler
    forms: list[Prediction]  # from each call's state and denoised latents to the output that `sampler` takes


def rehearsal(
    sampler: Callable[..., Tensor],
    model: Any,
    sigmas: Tensor,
    options: dict[str, Any],
    tell: Callable[[Tensor, Tensor, dict[str, Any]], Tensor] = lambda x, denoised, extra: denoised,
) -> Rehearsal:
    """One that shows no progress, calls no callback, and leaves the caller's noise sampler alone.

    `tell` is for a sampler that reads more than the answer. It gets each call's state, answer and further arguments,
    and returns the answer.
    """
    quiet = {name: None if name == "callback" else value for name, value in options.items()}
    quiet |= {"disable": True} if "disable" in inspect.signature(sampler).parameters or "disable" in options else {}

    def run(x: Tensor, denoise: Callable[[Tensor, float], Tensor]) -> Tensor:
        def call(state: Tensor, sigma: Tensor, **extra: Any) -> Tensor:
            return tell(state, denoise(state, first_of(sigma)), extra)

        own = {name: dict(value) if type(value) is dict else value for name, value in quiet.items()}
        own |= {"noise_sampler": lambda *_: torch.randn_like(x)} if options.get("noise_sampler") else {}
        return sampler(stand_in(model, __call__=call), x, sigmas.to("cpu", torch.float32, copy=True), **own)

    return run


def first_of(sigma: Tensor | float) -> float:
    """This waits for the device."""
    return float(sigma.flatten()[0] if isinstance(sigma, Tensor) else sigma)


def _sigmas(run: Rehearsal, ndim: int) -> list[float]:
    found: list[float] = []

    def denoise(x: Tensor, sigma: float) -> Tensor:
        found.append(sigma)
        if len(found) > MAX_STEPS:
            raise ValueError(f"it calls its model more than {MAX_STEPS} times")
        return torch.tanh(x / math.hypot(1, sigma))

    try:
        with OwnNoise(), torch.no_grad():
            run(torch.full((1,) * ndim, 3.0), denoise)
    except Exception as error:  # the sampler is the user's, and may fail in any way on such latents
        raise Unplannable(f"its sampler cannot be rehearsed ({type(error).__name__}: {error})") from error
    if not found or not all(0 < sigma < math.inf for sigma in found):
        raise Unplannable("its sampler calls its model at a sigma of 0, or not at all")
    return found


def _forms(grid: Grid, output: str) -> list[Prediction]:
    of_input, of_output = denoising(output, np.array(grid.times[:-1]))
    scales = (1 + grid.exploding * np.array(grid.sigmas[:-1]) ** 2) ** -0.5
    return list(map(Prediction, (-of_input * scales / of_output).tolist(), (1 / of_output).tolist()))


def calls_of(run: Rehearsal, grid: Grid, ndim: int, planner: Planner, key: Hashable | None = None) -> Calls:
    """Of a run over `grid`. The result is kept under `key`, if there is one."""
    output = planner.output_or(recorded_output("denoised", grid))
    if (calls := _known.get(key := key and (key, tuple(grid.sigmas), output, ndim))) is not None:
        return calls
    sigmas = _sigmas(run, ndim)
    own = grid_from_sigmas([*sigmas, grid.sigmas[-1]], grid.exploding)

    def loop(first: Tensor, unit: Callable[[Tensor], Tensor]) -> Tensor:
        expected = zip(sigmas, _forms(own, output), strict=True)

        def denoise(x: Tensor, sigma: float) -> Tensor:
            planned, form = next(expected, (math.nan, None))
            if form is None or not math.isclose(sigma, planned, rel_tol=SAME_SIGMA):
                raise Unplannable("its sampler chooses its steps by the latents")
            return (unit(x) - form.state * x) / form.output

        return run(first, denoise)

    try:
        linear = linear_part(loop, len(sigmas), ndim)
    except Unplannable as reason:
        raise reason.__cause__ if isinstance(reason.__cause__, Unplannable) else reason from None
    calls = Calls(own, Sampler(linear, output=output), _forms(own, output))
    if key is not None:
        if len(_known) >= KEPT:
            _known.clear()
        _known[key] = calls
    return calls


def plain_options(options: dict[str, Any]) -> Hashable | None:
    """The options that decide a sampler's steps, if all are plain values."""
    deciding = {k: v for k, v in options.items() if k not in ("callback", "disable", "extra_args", "noise_sampler")}
    plain = all(isinstance(value, int | float | str | None) for value in deciding.values())
    return ("options", *sorted(deciding.items())) if plain else None
