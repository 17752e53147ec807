"""The calls that a sampler in k-diffusion's style makes of its model: `sampler(model, x, sigmas, **options)`."""

import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastguide.hosts.standins import stand_in
from fastguide.plans.course import MAX_STEPS, Unplannable
from fastguide.plans.dry_run import LinearPart, OwnNoise, linear_part
from fastguide.sampling.grid import Grid, grid_from_sigmas
from fastguide.sampling.guidance import Guidance
from fastguide.sampling.step import Step, make_steps
from fastguide.step.linear import Prediction

# Runs a sampler on the CPU, from a state and with a function from a state and its sigma to the denoised latents.
Rehearsal = Callable[[Tensor, Callable[[Tensor, float], Tensor]], Tensor]
KEPT = 64
_known: dict[Hashable, "Calls"] = {}


class Calls(NamedTuple):
    grid: Grid  # with a step for each call of the model
    linear: LinearPart


def steps_by_sigma(guidance: Guidance, grid: Grid) -> Callable[[float], Step]:
    """The step for a call at any sigma, on the grid or between its points. It guides all samples or none."""
    listed = {step.sigma: step for step in make_steps(guidance, grid, "denoised")}

    def step_at(sigma: float) -> Step:
        if (step := listed.get(sigma)) is None:
            ends = [sigma, max((other for other in grid.sigmas if other < sigma), default=0.0)]
            (step,) = make_steps(guidance, grid_from_sigmas(ends, grid.exploding), "denoised", start=min(grid.times))
        return replace(step, rows=None)

    return step_at


def rehearsal(sampler: Callable[..., Tensor], model: Any, sigmas: Tensor, options: dict[str, Any]) -> Rehearsal:
    """One that shows no progress, calls no callback, and leaves the caller's noise sampler alone."""
    quiet = {name: value for name, value in options.items() if name != "callback"}
    quiet |= {"disable": True} if "disable" in inspect.signature(sampler).parameters or "disable" in options else {}

    def run(x: Tensor, denoise: Callable[[Tensor, float], Tensor]) -> Tensor:
        noise = {"noise_sampler": lambda *_: torch.randn_like(x)} if options.get("noise_sampler") else {}
        seen = stand_in(model, __call__=lambda state, sigma, **_: denoise(state, first_of(sigma)))
        return sampler(seen, x, sigmas.to("cpu", torch.float32, copy=True), **quiet | noise)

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


def calls_of(
    run: Rehearsal, grid: Grid, ndim: int, forms: Callable[[Grid], list[Prediction]], key: Hashable | None
) -> Calls:
    """Of a run over `grid`. `forms` gives what the linear part is to take. The result is kept under `key`, if given."""
    if (calls := _known.get(key := key and (key, tuple(grid.sigmas), grid.exploding, ndim))) is not None:
        return calls
    sigmas = _sigmas(run, ndim)
    own = grid_from_sigmas([*sigmas, grid.sigmas[-1]], grid.exploding)

    def loop(first: Tensor, output: Callable[[Tensor], Tensor]) -> Tensor:
        expected = zip(sigmas, forms(own), strict=True)

        def denoise(x: Tensor, sigma: float) -> Tensor:
            planned, form = next(expected, (math.nan, None))
            if form is None or not math.isclose(sigma, planned, rel_tol=1e-5):
                raise ValueError("it chooses its steps by the latents")
            return (output(x) - form.state * x) / form.output

        return run(first, denoise)

    calls = Calls(own, linear_part(loop, len(sigmas), ndim))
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
