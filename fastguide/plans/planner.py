"""What `plan=`, `calibrate=`, `speed=` and `max_error=` ask for, and so what becomes of each call."""

import functools
import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from fastguide.plans.course import Course, Unplannable
from fastguide.plans.forecaster import Forecaster
from fastguide.plans.plan import Plan, checked_speed
from fastguide.plans.recorder import Recorder
from fastguide.plans.recording import Recording

MAX_ERROR = 0.3
PACKAGE = str(Path(__file__).parents[1])
PROBED_SAMPLES = 4  # after so many of one course, calibration adds no probes


class Planner:
    """It lasts for any number of calls, which threads may make at once."""

    def __init__(self, plan: Plan | None, calibrate: Plan | None, speed: float | None, max_error: float | None) -> None:
        for name, value in (("plan", plan), ("calibrate", calibrate)):
            if value is not None and not isinstance(value, Plan):
                raise TypeError(f"{name} must be an fg.Plan, as fg.load_plan(folder) gives, got {type(value).__name__}")
        if plan is not None and calibrate is not None:
            raise TypeError("calibration needs ordinary calls: pass calibrate or plan, not both")
        if max_error is not None and (
            isinstance(max_error, bool) or not (isinstance(max_error, Real) and max_error > 0)
        ):
            raise ValueError(f"max_error must be a positive number, or math.inf, got {max_error!r}")
        if speed is None and plan is None and max_error == math.inf:
            raise ValueError("max_error=math.inf keeps a speed whatever happens: give speed or plan too")
        self.learns, self.serves = plan is None, plan is not None or speed is not None or max_error is not None
        self.max_error = MAX_ERROR if max_error is None else float(max_error)
        self.speed = checked_speed(speed) if speed is not None else math.inf if plan is None else plan.speed
        if plan is not None:
            plan.require_recordings()
        self._plan = plan or calibrate or Plan()
        self.calibration = self._plan.calibration if self.learns else self._plan.calibration.snapshot()
        self.say: Callable[[str], None] = functools.partial(warnings.warn, skip_file_prefixes=(PACKAGE,))
        self._said: set[str] = set()

    @classmethod
    def of(
        cls, plan: Plan | None, calibrate: Plan | None, speed: float | None, max_error: float | None
    ) -> "Planner | None":
        return None if plan is calibrate is speed is max_error is None else cls(plan, calibrate, speed, max_error)

    @property
    def plan(self) -> Plan:
        """What is known now, as a plan that later calls do not change."""
        return Plan(self.calibration.snapshot()).at_speed(self.speed if self.speed < math.inf else self._plan.speed)

    @property
    def idle(self) -> bool:
        """Whether every call is the stock one, with nothing to learn."""
        return self.speed == 1 and not self.learns

    def output_or(self, default: str) -> str:
        """The kind of output to plan in, for a host that sees denoised latents and so can make any kind of them."""
        recorded = (recording.course.output for recording in self.calibration.recordings)
        return next((output for output in recorded if "velocity" not in (output, default)), default)

    def warn(self, kind: str, message: str) -> None:
        """Once for each kind."""
        if kind not in self._said:
            self._said.add(kind)
            self.say(message)

    def decline(self, reason: Unplannable) -> None:
        outcome = "runs as stock" if self.serves else "is not recorded"
        self.warn("declined", f"fastguide can make no plan for this call, so it {outcome}: {reason}")

    def as_recorded(self, course: Course, former_names: Collection[tuple[str, bool]]) -> Course:
        """`course` under a name that format 1 gave its guidance, if a recording has one. Some hid the weights."""
        for name, hidden in former_names:
            if any(recording.course.learned == name for recording in self.calibration.recordings):
                return replace(course, learned=name, weights=course.weights * (not hidden))
        return course

    def begin(self, course: Course, backend: str, reserve: float) -> Forecaster | Recorder | None:
        """What a call with this course does, where None is nothing. `reserve` is the `Recorder`'s."""
        calibration = self.calibration
        known = calibration.known(course, pooled=not self.learns) if self.serves else ()
        if self.learns and not known:
            earlier = calibration.recording_of(course)
            if earlier or not calibration.is_full:
                probes = earlier is None or earlier.probed < PROBED_SAMPLES
                return Recorder(course, probes, earlier.basis if earlier else None, reserve)
            raise Unplannable(f"the plan is full, with {len(calibration.recordings)} other kinds of call")
        if self.speed == 1:
            return None
        router = calibration.router(known or self._nearest(course), course)
        return Forecaster(router, course.passes.sum() / self.speed, self.max_error, bool(known), backend)

    def _nearest(self, course: Course) -> tuple[Recording, ...]:
        recorded = [recording.course for recording in self.calibration.recordings]
        if all(own.output != course.output for own in recorded):
            raise ValueError(
                f"the plan is for another backbone: it predicts {recorded[0].output}, and this one {course.output}"
            )
        if all(own.learned != course.learned for own in recorded):
            guidance = "this learned schedule or guider" if course.learned else "a hand-set weight"
            raise Unplannable(f"the plan has recorded no call with {guidance}. Calibrate it on one")
        if not (nearest := self.calibration.nearest(course)):
            raise Unplannable(
                "the plan has recorded no sampler that adds as much noise as this one. Calibrate it on one"
            )
        return nearest

    def learn(self, recording: Recording, backbone: dict[str, Any] | None) -> None:
        if not self.calibration.add(recording, backbone, if_unknown=self.serves):
            raise Unplannable(f"the plan is full, with {len(self.calibration.recordings)} other kinds of call")

    def note(self, forecaster: Forecaster) -> None:
        """Says so if a call has ended on more passes than its speed allows."""
        if 0 < forecaster.budget < forecaster.spent - 1e-6:
            share = forecaster.spent / forecaster.router.course.passes.sum()
            self.warn(
                "slower",
                f"this call is too unlike those that the plan recorded, or too short, for a speed of {self.speed:g}, "
                f"so it runs {share:.0%} of its model passes to stay "
                f"within max_error={self.max_error:g}",
            )
