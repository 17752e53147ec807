"""The steps that a `Stepper` yields under `plan=` and `calibrate=`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastguide.plans.plan import Plan
from fastguide.sampling.pilots import Calibrating, Jumping, course_of
from fastguide.sampling.step import Step

# From x, cond, uncond, and the guided output if the model adjusts it, to the next state.
Advance = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


@dataclass(frozen=True, eq=False)
class PilotedStep(Step):
    advance: Advance

    def __call__(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
        return self.advance(x, cond, uncond, None)

    def adjusted(self, x: Tensor, cond: Tensor, uncond: Tensor, adjust: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return self.advance(x, cond, uncond, adjust(Step.combine(self, x, cond, uncond), cond))

    def with_stats(self, x: Tensor, cond: Tensor, uncond: Tensor) -> tuple[Tensor, Tensor]:
        return self(x, cond, uncond), self.stats(x, cond, uncond)

    def combine(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
        raise TypeError("a plan takes the steps itself, so it cannot serve a solver of your own: call step(x, ...)")


def _piloted(step: Step, advance: Callable[..., Tensor], last: Step | None = None) -> PilotedStep:
    """It ends where `last` does."""
    ends: dict[str, Any] = {"t": last.t, "sigma_next": last.sigma_next} if last else {}
    return PilotedStep(**vars(step) | ends, advance=functools.partial(advance, step))


def jumping_steps(plan: Plan, steps: Sequence[Step]) -> Iterator[Step]:
    pilot = Jumping(plan, course_of(steps))
    return (_piloted(steps[index], pilot.advance, steps[jump.to - 1]) for index, jump in pilot.jumps.items())


def calibrating_steps(plan: Plan, steps: Sequence[Step]) -> Iterator[Step]:
    """The ordinary run, and then the second run in the same loop.

    Its first step returns what the ordinary one did, and so does its last. Whatever a loop does to the state between
    steps, such as inpainting, therefore happens in both runs.
    """
    pilot, last = Calibrating(plan, course_of(steps)), len(steps) - 1
    ends: dict[int, Tensor] = {}  # the results of the ordinary run's first and last steps

    def advance(step: Step, x: Tensor, cond: Tensor, uncond: Tensor | None, guided: Tensor | None) -> Tensor:
        if step.index == 0 and last in ends:
            return ends[0]
        x_next = step(x, cond, uncond) if guided is None else step.along(x, guided)
        x_next = pilot.after(step, x, cond, step.combine(x, cond, uncond) if guided is None else guided, x_next)
        if step.index in (0, last) and step.index not in ends:
            ends[step.index] = x_next.clone()
            return x_next
        return ends.get(step.index, x_next)

    yield from (_piloted(step, advance) for step in steps)
    if pilot.wants_probe and last in ends:
        stepper = steps[0].stepper
        ordinary = dict(stepper.weights)
        yield from (_piloted(step, advance) for step in steps)
        stepper.weights = ordinary
