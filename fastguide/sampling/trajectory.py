"""The trajectory, which every host drives in the same way.

A host owns the loop and the sampler. For each call of the model it asks what is needed, which `runs` and `steps` say,
and then for the `answer` that its sampler gets. The sampler takes every step itself.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastguide.plans import bands
from fastguide.plans.course import Array, Course, Unplannable, euler_solver
from fastguide.plans.dry_run import LinearPart
from fastguide.plans.forecaster import Forecaster
from fastguide.plans.history import Outputs
from fastguide.plans.planner import Planner
from fastguide.plans.recorder import Recorder, Sighting
from fastguide.sampling.coefficients import Predicts, recorded_output
from fastguide.sampling.grid import Grid
from fastguide.sampling.guidance import Guidance
from fastguide.sampling.report import Report
from fastguide.sampling.step import Step, make_steps
from fastguide.schedules import BoundSchedule
from fastguide.step.linear import Prediction

Model = Callable[[Tensor], tuple[Tensor, Tensor | None]]  # cond and uncond, at a state of the current step
Look = Callable[[Tensor], Sighting | None]  # runs a step's model again, on a nudged state


class Sampler(NamedTuple):
    """What a plan needs to know of a host's sampler. Each part that is None is that of plain Euler steps."""

    linear: LinearPart | None = None
    scales: Array | None = None  # `Course.scales`
    output: str | None = None  # `Course.output`


class Trajectory:
    def __init__(
        self,
        guidance: Guidance,
        grid: Grid,
        predicts: Predicts,
        report: Report,
        log: dict[int, Tensor] | None = None,
    ) -> None:
        """`report` is the call's own, and has the planner if there is one. `log` is as in `Step`."""
        self.guidance, self.grid, self.predicts, self.report = guidance, grid, predicts, report
        self.steps = make_steps(guidance, grid, predicts, log)
        self.forecaster: Forecaster | None = None
        self.recorder: Recorder | None = None
        self.forms = [step.coefficients.slope for step in self.steps]
        self.looks: dict[int, Look] = {}  # for the postponed probes
        self.backbone: dict[str, Any] | None = None

    @property
    def planner(self) -> Planner | None:
        return self.report.planner

    def course(
        self,
        sampler: Sampler,
        like: Tensor | None,
        dtypes: Collection[torch.dtype],
        own_weight: float = 0.0,
        name: str = "",
    ) -> Course:
        """For latents `like` these, whose states and outputs have the `dtypes`. This may wait for the device.

        `own_weight` and `name` describe the host's guidance, where it is not ours.
        """
        steps = self.steps[: len(sampler.linear.noise)] if sampler.linear else self.steps
        first, nominal, batch = next((step.omega for step in steps if step.guided), 0.0), 1.0, 1
        if isinstance(first, BoundSchedule):
            batch = len(first.condition)
        elif isinstance(first, Tensor):
            batch, nominal = first.numel(), float(first.float().mean()) or 1.0
        weights = np.array([step.omega if isinstance(step.omega, float) else nominal for step in steps]) + own_weight
        passes = 1 + (weights != 0) * np.array([1 if step.rows is None else len(step.rows) / batch for step in steps])
        times, sigmas = np.array([(step.s, step.sigma) for step in steps]).T
        course = Course(
            times,
            weights,
            passes,
            (1 + self.grid.exploding * sigmas**2) ** -0.5 if sampler.scales is None else sampler.scales,
            sampler.linear.solver if sampler.linear else euler_solver([step.coefficients.length for step in steps]),
            sampler.output or recorded_output(self.predicts, self.grid),
            name or self.guidance.name(strength=0.5),
            rounding=max((0.4 * torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize < 4), default=0.0),
        )
        if sampler.linear is None or like is None:
            return course
        return course.with_noise(sampler.linear.noise, bands.as_planes(like).shape[1])

    def begin(
        self,
        describe: Callable[[], Course],
        forms: list[Prediction] | None = None,
        former_names: Collection[tuple[str, bool]] = (),
        reserve: float = 0.0,
    ) -> None:
        """Decides, before the first answer, whether the call is forecast, is recorded, or runs as it is.

        `describe` gives its `course`. `forms` turn each step's state and output into what that course's solver takes,
        if that is not the slope. The other arguments are the `Planner`'s.
        """
        self.forecaster = self.recorder = None
        if (planner := self.planner) is None or planner.idle:
            return
        try:
            former_names = [*former_names, *[(self.guidance.name(), False)] * self.guidance.learned]
            role = planner.begin(planner.as_recorded(describe(), former_names), self.guidance.backend, reserve)
        except Unplannable as reason:
            return planner.decline(reason)
        self.forecaster, self.recorder = (None, role) if isinstance(role, Recorder) else (role, None)
        self.forms = forms or self.forms

    def _planned(self, index: int) -> Forecaster | None:
        """A loop may go on beyond its course, and then runs as it is."""
        return self.forecaster if self.forecaster and index < len(self.forecaster.router.course.times) else None

    def runs(self, index: int) -> bool:
        """Whether this step needs the model at all. If so, `steps[index]` says which passes."""
        return not (forecaster := self._planned(index)) or forecaster.runs(index)

    def interrupt(self, index: int) -> None:
        """Takes note that the model, or what it is conditioned on, is another from this step on."""
        if forecaster := self._planned(index):
            forecaster.interrupt(index)

    def outputs(self, step: Step, x: Tensor, cond: Tensor, uncond: Tensor | None) -> Outputs:
        """For a forecaster's own pass, which combines them if that takes only a weight."""
        weight, form = step.weight(x, cond, uncond), self.forms[step.index]
        if self.guidance.rule is None and step.guided:
            return Outputs(cond, uncond, weight, form)
        return Outputs(step.at(weight, x, cond, uncond), None, 0.0, form)

    def answer(self, index: int, x: Tensor, model: Model) -> Tensor:
        """The guided prediction at the state `x`, for a host that lets us call its model. That is done if needed."""
        step = self.steps[index]
        if forecaster := self._planned(index):
            fresh = self.outputs(step, x, *model(x)) if forecaster.runs(index) else None
            return forecaster.answer(index, x, fresh, self.forms[index])
        cond, uncond = model(x)
        weight = step.weight(x, cond, uncond)

        def look(nudged: Tensor) -> Sighting:
            outputs = model(nudged)
            return Sighting(nudged, outputs[0], step.at(weight, nudged, *outputs))

        guided = step.at(weight, x, cond, uncond)
        return self.answer_guided(index, Sighting(x, cond, guided), look)

    def answer_guided(self, index: int, seen: Sighting, look: Look, postpone: bool = True) -> Tensor:
        """The same for a host that has guided by itself. Of `seen`, a step that does not run needs only the state.

        Probes are postponed to the `end`, where they cannot disturb a model or a patch that has a state, unless the
        host can `look` only now.
        """
        x, _, guided = seen
        if forecaster := self._planned(index):
            fresh = Outputs(guided, None, 0.0, self.forms[index]) if forecaster.runs(index) else None
            return forecaster.answer(index, x, fresh, self.forms[index]).to(guided.dtype)
        if self.records(index) and (recorder := self.recorder):
            recorder.observe(index, seen, form := self.forms[index])
            if index in recorder.probed and postpone:
                recorder.postpone(index, x, guided)
                self.looks[index] = look
            elif index in recorder.probed:
                guided = guided.clone()  # a CUDA graph writes its next output over the original
                self._probe(recorder, index, look, recorder.nudged(index, x, guided, form))
        return guided

    def records(self, index: int) -> bool:
        return self.recorder is not None and index < len(self.recorder.course.times)

    def _probe(self, recorder: Recorder, index: int, look: Look, nudged: Tensor) -> None:
        if sighting := look(nudged):
            recorder.observe_probe(index, sighting, self.forms[index])

    def abandon(self, reason: Unplannable) -> None:
        """Lets the rest of the call run as it is, and records nothing."""
        if self.planner and (self.forecaster or self.recorder):
            self.planner.decline(reason)
        self.forecaster = self.recorder = None

    def end(self) -> None:
        """Adds a recording to the plan, or the estimated error to the report, and lets go of all latents."""
        planner, forecaster, recorder = self.planner, self.forecaster, self.recorder
        self.forecaster = self.recorder = None
        if planner and forecaster:
            self.report.error = math.hypot(self.report.error, forecaster.error)
            planner.note(forecaster)
        elif planner and recorder and recorder.seen:
            for index in sorted(self.looks):
                self._probe(recorder, index, self.looks.pop(index), recorder.nudged_later(index, self.forms[index]))
            try:
                planner.learn(recorder.finish(), self.backbone)
            except Unplannable as reason:
                planner.decline(reason)
