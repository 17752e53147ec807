"""`fg.guide_sampler`: guidance and plans for any sampler in k-diffusion's style."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastguide.hosts.sampler_calls import Calls, calls_of, plain_options, rehearsal
from fastguide.hosts.sampler_steps import SamplerSteps
from fastguide.hosts.standins import stand_in
from fastguide.plans.course import Unplannable
from fastguide.plans.plan import Plan
from fastguide.plans.planner import Planner
from fastguide.sampling.grid import Grid, make_grid
from fastguide.sampling.guidance import Guidance, Omega
from fastguide.sampling.report import Report
from fastguide.step.rules import GuidanceRule

Denoiser = Callable[..., Tensor]


def guide_sampler(
    sampler: Callable[..., Any],
    *,
    omega: Omega | None = None,
    rule: GuidanceRule | None = None,
    speed: float | None = None,
    max_error: float | None = None,
    plan: Plan | None = None,
    calibrate: Plan | None = None,
    record: bool = False,
    variance_exploding: bool | None = None,
) -> "GuidedSampler":
    """A sampler that takes the steps of `sampler`, with our guidance or for a fraction of the model passes.

        sample = fg.guide_sampler(sample_dpmpp_2m_sde, omega=schedule, speed=3)
        x = sample(model, x, sigmas, uncond=negative_model)

    `sampler` is called as `sampler(model, x, sigmas, **options)`, and `model(x, sigma)` and `uncond(x, sigma)` return
    denoised latents. A learned `omega` must be bound. `variance_exploding` is as in `fg.Stepper`, and the other
    arguments are those of `fg.guide`. `sample.report` tells what the latest call did.
    """
    if not callable(sampler):
        raise TypeError(f"sampler must be a function such as sample_euler, got {type(sampler).__name__}")
    if rule is not None and omega is None:
        raise ValueError("a sampler has no guidance of its own, so rule needs omega too")
    report = Report(planner=Planner.of(plan, calibrate, speed, max_error))
    return GuidedSampler(sampler, Guidance(omega, rule), record, variance_exploding, report)


@dataclass(frozen=True)
class GuidedSampler:
    sampler: Callable[..., Any]
    guidance: Guidance
    record: bool
    exploding: bool | None
    report: Report

    def __call__(
        self, model: Denoiser, x: Tensor, sigmas: Tensor, *, uncond: Denoiser | None = None, **options: Any
    ) -> Any:
        grid, report = make_grid(None, sigmas, self.exploding), Report(planner=self.report.planner)
        guidance = self.guidance if self.guidance.learned else self.guidance.for_batch(x, lambda: x)
        weights: dict[int, Tensor] | None = {} if self.record else None
        steps = SamplerSteps(guidance, grid, weights)
        if calls := self._calls(model, x, sigmas, grid, options):
            trajectory = steps.expect(calls, report)
            trajectory.begin(functools.partial(trajectory.course, calls.sampler, x, [x.dtype]), calls.forms)

        def denoise(state: Tensor, sigma: Tensor, **extra: Any) -> Tensor:
            step = steps.take(sigma)
            if step.guided and uncond is None:
                raise ValueError("omega guides this run, so it needs the unconditional model: pass uncond=")

            def outputs(at: Tensor) -> tuple[Tensor, Tensor | None]:
                report.rows += len(at) * (1 + step.guided)
                cond = model(at, sigma, **extra)
                # A CUDA graph writes its next output over the first.
                return (cond.clone(), uncond(at, sigma, **extra)) if uncond and step.guided else (cond, None)

            if steps.trajectory is not None:
                answer = steps.trajectory.answer(step.index, state, outputs)
            else:
                answer = step.combine(state, *outputs(state))
            if weights:
                report.times.append(step.s)
                report.weights.append(weights.pop(step.index))
            return answer

        try:
            result = self.sampler(stand_in(model, __call__=denoise), x, sigmas, **options)
            if steps.trajectory is not None:
                steps.trajectory.end()
            return result
        finally:
            self.report.show(report)

    def _calls(self, model: Denoiser, x: Tensor, sigmas: Tensor, grid: Grid, options: dict[str, Any]) -> Calls | None:
        """The sampler's calls of its model, if a plan wants them and they can be known beforehand."""
        if (planner := self.report.planner) is None or planner.idle:
            return None
        key = (plain := plain_options(options)) and (self.sampler, plain)
        try:
            return calls_of(rehearsal(self.sampler, model, sigmas, options), grid, x.ndim, planner, key)
        except Unplannable as reason:
            planner.decline(reason)
            return None
