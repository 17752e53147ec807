"""One loop of a pipeline under `plan=` or `calibrate=`. Both act where the pipeline steps its scheduler."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fastguide.pipelines.identity import denoisers, describe
from fastguide.pipelines.request import Refusal, Request
from fastguide.pipelines.solver import Handover
from fastguide.pipelines.solver_matrix import solver_matrix
from fastguide.pipelines.tracing import plain
from fastguide.pipelines.turn import Turn
from fastguide.plans.course import Course
from fastguide.sampling.pilots import Calibrating, Jumping, course_of
from fastguide.sampling.step import Step


class PlannedLoop:
    """It settles on its course at the first step, which always runs, and which shows the call's own guidance."""

    def __init__(self, request: Request, pipe: Any, first: int, earlier: Iterator[Calibrating]) -> None:
        """`earlier` has the loops of the ordinary call if this is the second run of a calibration."""
        self.request, self.pipe, self.first, self.earlier = request, pipe, first, earlier
        self.jumping: Jumping | None = None
        self.calibrating: Calibrating | None = None
        self.omega: Any = None  # of the first step

    def runs(self, index: int) -> bool:
        return self.jumping is None or index in self.jumping.jumps

    def check_ended(self, index: int, steps: int) -> None:
        if 0 < index < steps and not (self.jumping and self.jumping.next == index):
            raise ValueError("a plan needs the whole loop, and this call ends early, as with denoising_end")

    def _course(self, step: Step, handover: Handover) -> Course:
        steps, request, scheduler = step.stepper.steps, self.request, handover.scheduler
        if len({each.s for each in steps}) == 1 < len(steps):
            raise ValueError(f"a plan needs each step's noise level, which {type(scheduler).__name__} does not give")
        if request.omega is None:
            steps = [replace(each, omega=step.omega) for each in steps]
        others: dict[str, Any] = {}
        if not handover.is_euler:
            matrix, others["scales"] = solver_matrix(handover, self.first, len(steps))
            others["solver"] = matrix * np.array([1, *[1 if step.kind == "times" else -1] * len(steps)])
        if step.kind == "exploding":
            others["output"] = scheduler.config.get("prediction_type") or "epsilon"
        if request.guider:  # which combines the passes out of our sight
            others["learned"] = request.guider
            if (own := getattr(self.pipe.guider, "stepper", None)) is not None:
                others["passes"] = course_of(own.steps).passes
        return course_of(steps, **others)

    def _begin(self, step: Step, handover: Handover) -> None:
        plan, calibrate, self.omega = self.request.plan, self.request.calibrate, step.omega
        if plan is not None:
            self.jumping = Jumping(plan, self._course(step, handover))
        elif calibrate is not None:
            self.calibrating = next(self.earlier, None) or Calibrating(
                calibrate, self._course(step, handover), describe(denoisers(self.pipe)[0])
            )

    def advance(self, turn: Turn, handover: Handover, next_position: int) -> Any:
        """What `scheduler.step` returns."""
        outputs = None if self.request.guider else turn.outputs(handover)
        x, step = plain(handover.sample), turn.step
        if not isinstance(x, Tensor) or x.shape != handover.prediction.shape:
            raise Refusal("a plan needs a prediction of the shape of the latents")
        if step.index == 0:
            self._begin(step, handover)
        elif self._changes_weight(step):
            raise ValueError(
                "a callback or an option such as use_dynamic_cfg changes the guidance during the call, which a plan "
                "must know beforehand: put the change into omega"
            )

        if self.jumping is not None:
            if outputs is None:
                state = self.jumping.advance(step, x, x, None, plain(handover.prediction))
            else:
                state = self.jumping.advance(turn.oriented(turn.sign), x, *outputs, None)
            return handover.answer(state, next_position)

        assert self.calibrating is not None
        guided = plain(handover.prediction)
        result = handover.run(plain)
        stock = result[0]
        state = self.calibrating.after(step, x, turn.conditional(handover.prediction), guided, stock)
        return result if state is stock else handover.answer(state, next_position)

    def _changes_weight(self, step: Step) -> bool:
        expected = self.omega if self.request.omega is None else step.stepper.steps[step.index].omega
        return isinstance(expected, float) and abs(step.omega - expected) > 1e-6  # type: ignore[operator]
