"""A trajectory under a plan: one that jumps, and one that is recorded. Pipelines and loops drive the same two."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastguide.plans.course import Array, Course, euler_solver
from fastguide.plans.plan import Plan
from fastguide.plans.recorder import Recorder
from fastguide.runtime.fingerprints import fingerprint
from fastguide.sampling.step import Step
from fastguide.schedules import BoundSchedule
from fastguide.step.linear import MAX_HISTORY, Prediction, linear_step


def course_of(steps: Sequence[Step], solver: Array | None = None, **others: Any) -> Course:
    """For these steps, as Euler steps unless a `solver` is given. This may wait for the device."""
    first = next((step.omega for step in steps if step.guided), 0.0)
    learned, batch = "", 1
    if isinstance(first, BoundSchedule):
        # The head alone tells trained networks apart, and the arguments hold the strength.
        head = first.schedule.head().float().flatten()[:64].tolist()
        learned, batch, nominal = fingerprint(first.schedule.arguments(), head), len(first.condition), 1.0
    elif isinstance(first, Tensor):
        batch, nominal = first.numel(), float(first.float().mean()) or 1.0
    weights = [step.omega if isinstance(step.omega, float) else nominal for step in steps]
    passes = [1 + step.guided * (1 if step.rows is None else len(step.rows) / batch) for step in steps]
    sigmas, exploding = np.array([step.sigma for step in steps]), steps[0].kind == "exploding"
    parts: dict[str, Any] = {
        "solver": euler_solver([step.sigma - step.sigma_next for step in steps]) if solver is None else solver,
        "scales": (1 + exploding * sigmas**2) ** -0.5,
        "output": "epsilon" if exploding else "velocity",
        "passes": np.array(passes, float),
        "learned": learned,
    }
    return Course(np.array([step.s for step in steps]), np.array(weights), **parts | others)


def _prediction(step: Step) -> Prediction:
    """From the model's output to one that points to the data."""
    if step.stepper.prediction == "denoised":
        return Prediction(-1 / step.sigma, 1 / step.sigma) if step.sigma else Prediction(0.0, 1e-30)
    return Prediction(0.0, 1.0 if step.kind == "times" else -1.0)


class Jumping:
    """It holds the last outputs of one trajectory, and goes away with it."""

    def __init__(self, plan: Plan, course: Course) -> None:
        self.jumps = plan.route(course).jumps
        self.history: list[Tensor] = []  # newest first
        self.next = 0

    def advance(self, step: Step, x: Tensor, cond: Tensor, uncond: Tensor | None, guided: Tensor | None) -> Tensor:
        """The state at the next step that runs the model, from one pass over the latents.

        `guided` is for a caller that has made the guided output itself.
        """
        if step.index != self.next:
            raise RuntimeError(
                f"a plan's steps must each be taken once, in order: {self.next} is next, not {step.index}"
            )
        options = step.guidance(x, cond, uncond) if guided is None else {"omega": 0.0, "backend": step.stepper.backend}
        outputs = (cond, uncond if step.guided else None) if guided is None else (guided, None)
        self.next, mix = self.jumps[step.index]
        keep = None
        if self.next in self.jumps:  # in fp32, since the weights take differences of these
            keep = self.history[-1] if len(self.history) == MAX_HISTORY else torch.empty_like(x, dtype=torch.float32)
        options |= {"mix": mix, "history": self.history, "keep": keep}
        result, _ = linear_step(x, *outputs, s=step.seen[0], t=step.seen[1], prediction=_prediction(step), **options)
        self.history = [] if keep is None else [keep, *self.history][:MAX_HISTORY]
        return result


class Calibrating:
    """Adds a trajectory to a plan. If `wants_probe`, the caller then runs it again from the same start."""

    def __init__(self, plan: Plan, course: Course, backbone: dict[str, Any] | None = None) -> None:
        self.plan, self.backbone, self.recorder = plan, backbone, Recorder(course)
        self.wants_probe = plan.wants_probe(course)

    def after(self, step: Step, x: Tensor, cond: Tensor, guided: Tensor, x_next: Tensor) -> Tensor:
        """Takes note of a stock step. Returns its result, with an error put in if this is the second run."""
        recorder = self.recorder
        x_next = recorder.observe(step.index, x, cond, guided, _prediction(step), x_next)
        if step.index == len(recorder.course.times) - 1:
            self.plan.add(recorder.finish(), self.backbone)
        return x_next
