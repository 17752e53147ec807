"""One run of a ComfyUI sampler, as the host of a trajectory."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastguide.hosts.comfyui.denoiser import AFTER_CFG, Denoised, Denoiser
from fastguide.hosts.sampler_calls import Calls, calls_of, first_of, plain_options, rehearsal, steps_by_sigma
from fastguide.plans.course import Course, Unplannable
from fastguide.plans.planner import Planner
from fastguide.plans.recorder import Sighting
from fastguide.sampling.grid import grid_from_sigmas
from fastguide.sampling.guidance import Guidance
from fastguide.sampling.report import Report
from fastguide.sampling.trajectory import Trajectory


def _show(functions: list[Any], x: Tensor, denoised: Denoised, **others: Any) -> Tensor:
    """Calls post-CFG functions, as ComfyUI does."""
    guided, cond, uncond = denoised
    for function in functions:
        guided = function({"input": x, "denoised": guided, "cond_denoised": cond, "uncond_denoised": uncond} | others)
    return guided


class Run:
    """A CFG++ sampler also moves along the unconditional output. Each of its steps is then an ordinary one with more
    guidance: `denoised + lean * (uncond - denoised)` takes the place of both, and that is what a plan forecasts.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        guidance: Guidance | None,
        planner: Planner | None,
        sampler: Any,
        sigmas: Tensor,
        extra_args: dict[str, Any],
        like: Tensor,
    ) -> None:
        self.denoiser, self.report, self.index, self.stock_rows = denoiser, Report(planner=planner), -1, 0
        self.guidance = denoiser.bound(guidance, like) if guidance else Guidance()
        self.grid = grid_from_sigmas(sigmas.tolist(), denoiser.exploding)
        self.step_at = functools.cache(lambda: steps_by_sigma(self.guidance, self.grid))
        self.remarks: list[str] = []
        self.trajectory: Trajectory | None = None
        self.gap: Tensor | None = None  # the latest uncond - denoised
        if planner is not None and not planner.idle:
            planner.say = lambda text: self.remarks.append(f"{text[0].upper()}{text[1:]}.")
            try:
                self._plan(planner, sampler, sigmas, extra_args, like)
            except Unplannable as reason:
                planner.decline(reason)

    def _plan(self, planner: Planner, sampler: Any, sigmas: Tensor, extra_args: dict[str, Any], like: Tensor) -> None:
        if not hasattr(sampler, "sampler_function"):
            raise Unplannable(f"its sampler, a {type(sampler).__name__}, has no function to rehearse")
        model = SimpleNamespace(inner_model=self.denoiser.guider, sigmas=sigmas.cpu())
        options = {"extra_args": {"model_options": {}, "seed": 0}, "callback": None, **sampler.extra_options}

        def rehearsed(uncond_follows: bool) -> Calls:
            def tell(x: Tensor, denoised: Tensor, extra: dict[str, Any]) -> None:
                outputs = Denoised(denoised, denoised, denoised if uncond_follows else torch.zeros_like(x))
                _show(extra["model_options"].get(AFTER_CFG, []), x, outputs)

            function, plain = sampler.sampler_function, plain_options(sampler.extra_options)
            key = plain and (
                function,
                plain,
                uncond_follows,
                type(self.denoiser.guider.inner_model.model_sampling).__mro__[1:],
            )
            return calls_of(rehearsal(function, model, sigmas, options, tell), self.grid, like.ndim, planner, key)

        calls = rehearsed(True)
        both, alone = (np.diag(each.sampler.linear.solver)[1:] for each in (calls, rehearsed(False)))  # type: ignore[union-attr]
        self.leans = np.round(1 - np.divide(alone, both, out=np.ones_like(both), where=both != 0), 4)
        self.conditioning = self.denoiser.conditioning_at(calls.grid.sigmas[:-1])
        self.trajectory = trajectory = Trajectory(self.guidance, calls.grid, "denoised", self.report)
        trajectory.steps = [replace(step, rows=None) for step in trajectory.steps]

        def describe() -> Course:
            own = self.denoiser.own_weight if self.guidance.omega is None else 0.0
            course = trajectory.course(calls.sampler, like, [self.denoiser.dtype], own)
            if not self.leans.any():
                return course
            return replace(
                course, weights=course.weights - self.leans * (1 + course.weights), passes=2 + 0 * self.leans
            )

        trajectory.begin(describe, calls.forms)

    def answer(
        self, x: Tensor, sigma: Tensor, model_options: dict[str, Any] | None = None, seed: int | None = None
    ) -> Tensor:
        """What the sampler gets in place of the guider's output."""
        self.index, options, trajectory = self.index + 1, model_options or {}, self.trajectory
        index, functions = self.index, self.denoiser.samplers_functions(options)
        if trajectory is not None and index >= len(trajectory.steps):
            trajectory = None
        step = None
        if self.guidance.omega is not None:
            step = trajectory.steps[index] if trajectory else self.step_at()(first_of(sigma))
        self.stock_rows += len(x) * (1 + bool(step or functions or self.denoiser.own_weight))
        run = functools.partial(self.denoiser, step, sigma=sigma, model_options=options, seed=seed)
        denoised = run(x) if trajectory is None else self._planned(trajectory, x, run)
        return _show(functions, x, denoised, sigma=sigma, model_options=options, model=self.denoiser.guider.inner_model)

    def _planned(self, trajectory: Trajectory, x: Tensor, run: Callable[[Tensor], Denoised]) -> Denoised:
        index, lean = self.index, float(self.leans[self.index])

        def sighting(state: Tensor, outputs: Denoised) -> Sighting:
            guided, cond, uncond = outputs
            return Sighting(state, cond, guided.lerp(uncond, lean) if lean and uncond is not None else guided)

        if index and self.conditioning[index] != self.conditioning[index - 1]:
            trajectory.interrupt(index)
        fresh = run(x) if trajectory.runs(index) else Denoised(x, x, None)
        answer = trajectory.answer_guided(index, sighting(x, fresh), lambda nudged: sighting(nudged, run(nudged)))
        if trajectory.forecaster is None:
            return fresh
        if fresh.uncond is not None and self.leans.any():
            self.gap = fresh.uncond - fresh.guided
        if self.gap is None:
            return Denoised(answer, answer, answer)
        answer = answer.sub_(self.gap, alpha=lean)
        return Denoised(answer, answer, answer + self.gap)

    def end(self, say: Callable[[str], None]) -> list[str]:
        """What to tell the user."""
        trajectory, rows = self.trajectory, self.denoiser.rows
        forecast, learns = trajectory and trajectory.forecaster, trajectory and trajectory.recorder
        if learns:
            say("Learning from this run, which takes half as long again.")
        if trajectory is not None:
            trajectory.end()
        outcome = [
            f"Ran {rows} of {self.stock_rows} model passes, and so saved {1 - rows / max(self.stock_rows, 1):.0%}."
        ]
        if forecast:
            outcome.append(f"Estimated error: {self.report.error:.1%}.")
        elif learns and not self.remarks:
            outcome = ["This run was the stock one, and has been learned from. Runs like it are now fast."]
        return outcome + self.remarks
