"""One run of a ComfyUI sampler, as the host of a trajectory."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fastguide.hosts.comfyui.cfg_pp import Gaps
from fastguide.hosts.comfyui.denoiser import Denoised, Denoiser, Options, after_cfg
from fastguide.hosts.comfyui.rehearsal import rehearse
from fastguide.hosts.comfyui.speed import set_apart
from fastguide.hosts.comfyui.switches import switches
from fastguide.hosts.sampler_steps import SamplerSteps
from fastguide.plans.course import Course, Unplannable
from fastguide.plans.planner import Planner
from fastguide.plans.recorder import Sighting
from fastguide.sampling.grid import grid_from_sigmas
from fastguide.sampling.guidance import Guidance
from fastguide.sampling.report import Report
from fastguide.sampling.trajectory import Trajectory


def _planes(latent: Tensor) -> Tensor:
    """Sound, and sound packed with video, is [B, C, L], which a plan would take for tokens of L channels."""
    return latent[..., None, None] if latent.ndim == 3 else latent


class Run:
    def __init__(self, denoiser: Denoiser, guidance: Guidance | None, sigmas: Tensor, noise: Tensor) -> None:
        self.denoiser, self.guides, self.sigmas, self.noise = denoiser, guidance is not None, sigmas, noise
        self.grid = grid_from_sigmas(sigmas.tolist(), denoiser.exploding)
        # A sampler node that adds no noise goes on with another's run, whose schedule has already had its start.
        bound = denoiser.bound(guidance, noise) if guidance else Guidance()
        self.steps = SamplerSteps(bound, self.grid, start=None if noise.any() else 0.0)
        self.report, self.stock_passes = Report(), 0
        self.unseen: Tensor | None = None  # the part of the latest answer that a preview leaves out
        self.latest: Tensor | None = None  # the guider's latest output, under a CFG++ sampler

    @property
    def learns(self) -> bool:
        return bool(self.steps.trajectory and self.steps.trajectory.recorder)

    @property
    def forecasts(self) -> bool:
        return bool(self.steps.trajectory and self.steps.trajectory.forecaster)

    def plan(self, planner: Planner, sampler: Any) -> None:
        """Has the run forecast or recorded, if it can be."""
        denoiser, self.report.planner = self.denoiser, planner
        guided = self.guides or denoiser.own_weight != 0
        try:
            calls, leans = rehearse(sampler, denoiser, guided, self.sigmas, self.grid, self.noise.ndim, planner)
        except Unplannable as reason:
            return planner.decline(reason)
        self.gaps, self.switches = (
            Gaps(leans),
            switches(denoiser.guider.conds, denoiser.options, calls.grid.sigmas[:-1]),
        )
        trajectory, cfg_pp = self.steps.expect(calls, self.report), bool(leans.any())

        def describe() -> Course:
            own_weight = 0.0 if self.guides else denoiser.own_weight
            course = trajectory.course(calls.sampler, _planes(self.noise), [denoiser.dtype], own_weight)
            course = replace(course, weights=course.weights - leans.sum(1) * (1 + course.weights))
            if cfg_pp or denoiser.both_passes:
                course = replace(course, passes=np.full_like(course.passes, 2))
            return set_apart(course, denoiser.company() + ["CFG++"] * cfg_pp, bool(self.switches), planner)

        trajectory.begin(describe, calls.forms)

    def answer(self, x: Tensor, sigma: Tensor, model_options: Options | None = None, seed: int | None = None) -> Tensor:
        """What the sampler gets in place of the guider's output."""
        denoiser, options, step = self.denoiser, model_options or {}, self.steps.take(sigma)
        run = functools.partial(denoiser, step if self.guides else None, sigma=sigma, options=options, seed=seed)
        denoised = self._planned(trajectory, x, run) if (trajectory := self.steps.trajectory) else run(x)
        self.stock_passes += 2 if self.guides else denoiser.latest_passes
        return after_cfg(denoiser.samplers_functions(options), denoiser.arguments | {"sigma": sigma}, x, denoised)

    def _planned(self, trajectory: Trajectory, x: Tensor, run: Callable[[Tensor], Denoised]) -> Denoised:
        index, shape = self.steps.index, x.shape
        if index in self.switches:
            trajectory.interrupt(index)
        runs, lean = trajectory.runs(index), float(self.gaps.leans[index].sum())
        fresh = run(x) if runs else Denoised(x, x, x)
        bend = None
        if cfg_pp := runs and self.gaps.leans.any():
            self.latest, bend = fresh.guided, self.gaps.bend(index, fresh.uncond - fresh.guided)

        def sighting(state: Tensor, outputs: Denoised) -> Sighting:
            guided = outputs.guided.lerp(outputs.uncond, lean) if cfg_pp else outputs.guided
            return Sighting(*map(_planes, (state, outputs.cond, guided if bend is None else guided + bend)))

        seen = sighting(x, fresh)
        answer = trajectory.answer_guided(index, seen, lambda at: sighting(at, run(at.reshape(shape)))).reshape(shape)
        if trajectory.forecaster is None:
            return fresh
        shown = fresh.guided if runs else self.latest if lean else None  # a forecast that leans is no picture
        self.unseen = None if shown is None else answer - shown
        return Denoised(answer, answer, answer)

    def previewing(self, callback: Callable[..., Any], mask: Tensor | None) -> Callable[..., Any]:
        """An answer also makes up for the misses of earlier forecasts, which `callback` should not see."""

        def show(step: int, denoised: Tensor, *others: Any) -> Any:
            if self.unseen is not None:
                denoised = denoised - (self.unseen if mask is None else mask * self.unseen)
            return callback(step, denoised, *others)

        return show

    def end(self) -> None:
        """Runs the probes and learns, or estimates the error."""
        if self.steps.trajectory is not None:
            self.steps.trajectory.end()
