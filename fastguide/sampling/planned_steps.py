"""A plan in a loop of the user's, where we take the Euler steps and the loop sees only those that need the model."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fastguide.plans import bands
from fastguide.plans.course import Unplannable
from fastguide.plans.history import Outputs
from fastguide.plans.recorder import Sighting
from fastguide.sampling.step import Step
from fastguide.sampling.trajectory import Sampler, Trajectory

# From x, cond, uncond, and the guided output if the model adjusts it, to the next state.
Advance = Callable[["PlannedStep", Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
NOISE = 5e-4  # the least change to nine elements in ten, over the state's size, that is more than a rounding
ADDS_NOISE = (
    "this loop adds noise between steps, so the steps that a plan jumps over would lose theirs: write it as a "
    "sampler, and pass that to fg.guide_sampler"
)
PROBE_RESERVE = 2  # passes, for the one step between the ordinary ones and the probes


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedStep(Step):
    advance: Advance

    def __call__(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
        return self.advance(self, x, cond, uncond, None)

    def adjusted(self, x: Tensor, cond: Tensor, uncond: Tensor, adjust: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return self.advance(self, x, cond, uncond, adjust(Step.combine(self, x, cond, uncond), cond))

    def with_stats(self, x: Tensor, cond: Tensor, uncond: Tensor) -> tuple[Tensor, Tensor]:
        return self(x, cond, uncond), self.stats(x, cond, uncond)

    def combine(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
        raise TypeError(
            "a plan takes these steps itself, so it cannot serve a solver of your own here: use fg.guide_sampler"
        )

    def end_at(self, sigma: float, time: float) -> None:
        vars(self).update(sigma_next=sigma, t=time)


def _added_noise(x: Tensor, given: Tensor) -> float:
    """How much noise the loop has added to the state that it was `given`. Inpainting changes only a part of it."""
    now, before = _sample_of(x).float(), given.to(x.device).float()
    change = now - before
    spread, low, size = torch.stack([change.std(), change.abs().quantile(0.1), now.square().mean().sqrt()]).tolist()
    return spread if low > NOISE * size else 0.0


def _sample_of(x: Tensor) -> Tensor:
    stride = math.ceil(x.numel() / 4096) | 1
    return x.detach().flatten()[::stride].clone()


class PlannedSteps:
    """One run of a `Stepper` that has a planner."""

    def __init__(self, trajectory: Trajectory) -> None:
        self.trajectory, self.next = trajectory, 0
        self.given: Tensor | None = None  # some elements of the latest state that the loop was given
        self.noise = np.zeros(len(trajectory.steps))
        self.result: Tensor | None = None
        self.version: int | None = None  # of `result`, which tensors of inference mode do not have
        self.handed_out = False  # whether the loop has a nudged state
        self.probing = False  # whether it has been given the steps of the probes
        self._begin()

    def _begin(self, *dtypes: torch.dtype) -> None:
        self.trajectory.begin(lambda: self.trajectory.course(Sampler(), None, dtypes), reserve=PROBE_RESERVE)

    def __len__(self) -> int:
        if forecaster := self.trajectory.forecaster:
            return int(forecaster.route.runs.sum())
        probes = len(recorder.probed) if (recorder := self.trajectory.recorder) else 0
        return len(self.trajectory.steps) + probes + bool(probes)

    def __iter__(self) -> Iterator[Step]:
        trajectory, steps, index = self.trajectory, self.trajectory.steps, 0
        while index < len(steps):
            yield self._aimed(PlannedStep(**vars(steps[index]), advance=self._advance))
            if self.next <= index and trajectory.forecaster:  # the loop lists its steps before it takes them
                trajectory.forecaster.fixed = True
            index = self.next if self.next > index else self._following(index)
        # The probes come last, so that nothing that the loop does between steps can change its result. The first of
        # these steps only hands out a state, and the last hands back the result.
        probed, self.probing = sorted(trajectory.recorder.probed) if trajectory.recorder else [], True
        for index, following in zip([len(steps) - 1, *probed], [*probed, len(steps)], strict=True) if probed else ():
            step = PlannedStep(
                **vars(replace(steps[index], log=None)), advance=functools.partial(self._probe, following)
            )
            step.end_at(trajectory.grid.sigmas[following], trajectory.grid.times[following])
            yield step

    def _following(self, index: int) -> int:
        return self.trajectory.forecaster.following(index) if self.trajectory.forecaster else index + 1

    def _aimed(self, step: PlannedStep) -> PlannedStep:
        grid, to = self.trajectory.grid, self._following(step.index)
        step.end_at(grid.sigmas[to], grid.times[to])
        return step

    def _advance(
        self, step: PlannedStep, x: Tensor, cond: Tensor, uncond: Tensor | None, guided: Tensor | None
    ) -> Tensor:
        trajectory, index = self.trajectory, step.index
        if index != self.next:
            raise RuntimeError(f"a plan's steps must each be taken once, in order: {self.next} is next, not {index}")
        half = min(x.dtype.itemsize, cond.dtype.itemsize) < 4
        if index == 0 and half and not (trajectory.forecaster and trajectory.forecaster.fixed):
            self._begin(x.dtype, cond.dtype)  # again, now that the rounding is known
            self._aimed(step)
        trajectory.report.rows += step.passes(len(x))
        noise = 0.0 if self.given is None or self._untouched(x) else _added_noise(x, self.given)
        plain = trajectory.steps[index]

        if forecaster := trajectory.forecaster:
            if noise:
                raise ValueError(ADDS_NOISE)
            self.next, form = forecaster.following(index), trajectory.forms[index]
            fresh = trajectory.outputs(plain, x, cond, uncond) if guided is None else Outputs(guided, None, 0.0, form)
            result = forecaster.jump(index, x, fresh)
        else:
            self.next, self.noise[index - 1] = index + 1, noise
            result = plain(x, cond, uncond) if guided is None else plain.along(x, guided)
            self._record(plain, x, cond, plain.combine(x, cond, uncond) if guided is None else guided)
        self.result, self.given = result, _sample_of(result)
        self.version = None if result.is_inference() else result._version
        if self.next == len(trajectory.steps):
            self._conclude(result)
        return result

    def _untouched(self, x: Tensor) -> bool:
        """Whether the loop has handed back the very state that it got, as far as that shows without a wait."""
        return x is self.result and self.version is not None and x._version == self.version

    def _record(self, step: Step, x: Tensor, cond: Tensor, guided: Tensor) -> None:
        if recorder := self.trajectory.recorder:
            recorder.observe(step.index, Sighting(x, cond, guided), step.coefficients.slope)
            recorder.postpone(step.index, x, guided)

    def _conclude(self, result: Tensor) -> None:
        if (recorder := self.trajectory.recorder) and self.noise.any():  # so that no later run of this loop jumps
            recorder.course = recorder.course.with_noise(self.noise, bands.as_planes(result).shape[1])
            if not self.probing:
                recorder.probed, recorder.waiting = set(), {}
            if (planner := self.trajectory.report.planner) and planner.serves:
                planner.decline(Unplannable(ADDS_NOISE))
        self.result = result.clone() if recorder and recorder.waiting else None
        if self.result is None:
            self.trajectory.end()

    def _probe(
        self, following: int, step: PlannedStep, x: Tensor, cond: Tensor, uncond: Tensor | None, guided: Tensor | None
    ) -> Tensor:
        self.trajectory.report.rows += step.passes(len(x))
        if (recorder := self.trajectory.recorder) and self.handed_out and not self.noise.any():
            guided = Step.combine(step, x, cond, uncond) if guided is None else guided
            recorder.observe_probe(step.index, Sighting(x, cond, guided), step.coefficients.slope)
        self.handed_out = True
        if recorder and recorder.waiting:
            return recorder.nudged_later(following, self.trajectory.forms[following])
        result, self.result = self.result, None
        assert result is not None
        self.trajectory.end()
        return result
