"""`fg.Stepper`: a trajectory for a loop of the user's, with the Euler steps taken by us."""

import copy
from collections.abc import Iterator
from typing import Literal

from torch import Tensor

from fastguide.plans.plan import Plan
from fastguide.plans.planner import Planner
from fastguide.sampling.coefficients import Predicts
from fastguide.sampling.grid import Numbers, make_grid
from fastguide.sampling.guidance import Guidance, Omega
from fastguide.sampling.planned_steps import PlannedSteps
from fastguide.sampling.report import Report
from fastguide.sampling.step import Step
from fastguide.sampling.trajectory import Trajectory
from fastguide.step.rules import GuidanceRule


class Stepper:
    """The steps of one guided trajectory, for a loop of your own.

        for step in fg.Stepper(omega=schedule, sigmas=sigmas):
            cond = model(x, step.sigma, prompt)
            uncond = model(x, step.sigma, negative) if step.guided else None
            x = step(x, cond, uncond)

    Args:
        omega: A number, a [B] tensor, a hand-set or bound schedule, or a function of s. Without it no step is guided.
        sigmas: The N + 1 ends of N steps, for a model whose velocity points toward the noise, as in diffusers.
        times: Or the paper's times, with noise at 0 and data at 1, for a model whose velocity points toward the data.
        rule, backend: As in `guided_euler_step`.
        plan: Yield only the steps that this plan runs, each of which jumps to the next.
        calibrate: Record the trajectory in this plan. For its first samples, half of the steps then come a second time,
            to measure how errors grow. The loop still ends on its ordinary result.
        speed, max_error: As in `fg.guide`. Without a plan, the first loop over this Stepper is learned from. `report`
            has the estimated error of the latest loop, and the plan.
        prediction: "velocity", which also serves noise predictions on variance-exploding sigmas, or "denoised".
        variance_exploding: Whether the state is `data + sigma * noise`, which is the time `1 / (1 + sigma)`. By
            default it is taken to be so if any sigma exceeds 1.
        record: Keep in `weights` the [B] weights of each step taken, by its index.
    """

    def __init__(
        self,
        *,
        omega: Omega | None = None,
        sigmas: Numbers | None = None,
        times: Numbers | None = None,
        rule: GuidanceRule | None = None,
        plan: Plan | None = None,
        calibrate: Plan | None = None,
        speed: float | None = None,
        max_error: float | None = None,
        prediction: Literal["velocity", "denoised"] = "velocity",
        variance_exploding: bool | None = None,
        record: bool = False,
        backend: str = "auto",
    ) -> None:
        if prediction not in ("velocity", "denoised"):
            raise ValueError(f'prediction must be "velocity" or "denoised", got {prediction!r}')
        grid = make_grid(times, sigmas, variance_exploding)
        velocity: Predicts = "velocity" if sigmas is None else "epsilon" if grid.exploding else "flow"
        self.report = Report(planner=Planner.of(plan, calibrate, speed, max_error))
        self.weights: dict[int, Tensor] = {}
        self.trajectory = Trajectory(
            Guidance(omega, rule, backend),
            grid,
            velocity if prediction == "velocity" else "denoised",
            self.report,
            self.weights if record else None,
        )

    def __iter__(self) -> Iterator[Step]:
        self.weights.clear()
        self.report.show(Report())
        return iter(self._steps())

    def __len__(self) -> int:
        """How many steps the next loop gets. A plan may add some, if its forecasts miss."""
        return len(self._steps())

    def _steps(self) -> PlannedSteps | list[Step]:
        """Each loop has a trajectory of its own, so that asking for the length disturbs none."""
        return self.trajectory.steps if self.report.planner is None else PlannedSteps(copy.copy(self.trajectory))
