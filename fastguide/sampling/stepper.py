"""The `Stepper`, which owns a trajectory. `fg.sample`, `fg.guide`, training and a user's own loop all drive one."""

from collections.abc import Iterator
from typing import Literal

from torch import Tensor

from fastguide.plans.plan import Plan, check_plans
from fastguide.sampling.grid import Numbers, make_grid
from fastguide.sampling.piloted import calibrating_steps, jumping_steps
from fastguide.sampling.pilots import course_of
from fastguide.sampling.step import Step
from fastguide.sampling.weights import Omega, settle
from fastguide.step.rules import GuidanceRule, check_rule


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
        calibrate: Record the trajectory in this plan. Until that has 16 samples, the steps then come a second time, to
            measure how errors grow. The loop still ends on its ordinary result.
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
        prediction: Literal["velocity", "denoised"] = "velocity",
        variance_exploding: bool | None = None,
        record: bool = False,
        backend: str = "auto",
    ) -> None:
        check_rule(rule)
        check_plans(plan, calibrate)
        self.plan, self.calibrate = plan, calibrate
        if prediction not in ("velocity", "denoised"):
            raise ValueError(f'prediction must be "velocity" or "denoised", got {prediction!r}')
        self.grid = grid = make_grid(times, sigmas, variance_exploding)
        self.rule, self.prediction, self.record, self.backend = rule, prediction, record, backend
        self.weights: dict[int, Tensor] = {}
        self.steps: list[Step] = []
        for i, (weight, rows, seen) in enumerate(settle(0.0 if omega is None else omega, grid)):
            (s, t), (sigma, sigma_next) = grid.times[i : i + 2], grid.sigmas[i : i + 2]
            self.steps.append(Step(self, i, s, t, sigma, sigma_next, weight, rows, seen, grid.kind))

    def __iter__(self) -> Iterator[Step]:
        self.weights = {}
        if self.plan is not None:
            return jumping_steps(self.plan, self.steps)
        return iter(self.steps) if self.calibrate is None else calibrating_steps(self.calibrate, self.steps)

    def __len__(self) -> int:
        if self.plan is not None:
            return len(self.plan.route(course_of(self.steps)).jumps)
        return len(self.steps) * (
            1 + (self.calibrate is not None and self.calibrate.wants_probe(course_of(self.steps)))
        )
