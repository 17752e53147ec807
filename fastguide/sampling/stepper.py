"""The `Stepper`, which owns a trajectory. `fg.sample`, `fg.guide`, training and a user's own loop all drive one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from fastguide.sampling.grid import Kind, Numbers, Span, make_grid
from fastguide.sampling.weights import Omega, StepWeight, per_sample, settle
from fastguide.schedules import BoundSchedule
from fastguide.step.calls import combine, geometric_stats, guided_euler_step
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
        prediction: Literal["velocity", "denoised"] = "velocity",
        variance_exploding: bool | None = None,
        record: bool = False,
        backend: str = "auto",
    ) -> None:
        check_rule(rule)
        if prediction not in ("velocity", "denoised"):
            raise ValueError(f'prediction must be "velocity" or "denoised", got {prediction!r}')
        self.grid = grid = make_grid(times, sigmas, variance_exploding)
        self.rule, self.prediction, self.record, self.backend = rule, prediction, record, backend
        self.weights: dict[int, Tensor] = {}
        self.steps: list[Step] = []
        for i, (weight, rows, seen) in enumerate(settle(0.0 if omega is None else omega, grid)):
            (s, t), (sigma, sigma_next) = grid.times[i : i + 2], grid.sigmas[i : i + 2]
            self.steps.append(Step(self, i, s, t, sigma, sigma_next, weight, rows, seen, grid.kind))

    def at(self, index: int) -> "Step | None":
        """The step from the grid's point `index`, or None if the model need not run there."""
        return self.steps[index]

    def __iter__(self) -> Iterator["Step"]:
        self.weights = {}
        return (step for index in range(len(self.steps)) if (step := self.at(index)))

    def __len__(self) -> int:
        return sum(self.at(index) is not None for index in range(len(self.steps)))


@dataclass(frozen=True, eq=False)
class Step:
    """One step of a `Stepper`, from `s` to `t`, or from `sigma` to `sigma_next`: `x = step(x, cond, uncond)`.

    `rows` holds the indices of the samples that it guides, or is None if it treats all alike. The other samples may
    have any finite `uncond`.
    """

    stepper: Stepper
    index: int
    s: float
    t: float
    sigma: float
    sigma_next: float
    omega: StepWeight
    rows: Tensor | None
    seen: Span  # the span that a learned schedule is asked about
    kind: Kind

    @property
    def guided(self) -> bool:
        """Whether the step needs the unconditional pass."""
        return not isinstance(self.omega, float) or self.omega != 0

    def __call__(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
        """The state after a guided Euler step, in one pass over the [B, ...] latents."""
        return guided_euler_step(x, cond, uncond if self.guided else None, **self._options(x, cond, uncond))

    def with_stats(self, x: Tensor, cond: Tensor, uncond: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and the `stats` of this one."""
        if not self._as_seen:
            return self(x, cond, uncond), self.stats(x, cond, uncond)
        return guided_euler_step(x, cond, uncond, return_stats=True, **self._options(x, cond, uncond))

    def combine(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
        """The guided prediction alone, of the kind that the model makes, for a solver of your own."""
        weight, rule, backend = self.weight(x, cond, uncond), self.stepper.rule, self.stepper.backend
        if uncond is None or not self.guided:
            return cond
        if rule is not None and self.stepper.prediction == "denoised" and self.sigma:  # rules act on velocities
            v_cond, v_uncond = ((x - denoised) / self.sigma for denoised in (cond, uncond))
            return x.add(combine(v_cond, v_uncond, omega=weight, rule=rule, backend=backend), alpha=-self.sigma)
        return combine(cond, uncond, omega=weight, rule=rule, backend=backend)

    def weight(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor | float:
        """The step's weight: a number, or [B] of them."""
        weight, uncond = self.omega, self._needed(cond, uncond)
        if isinstance(weight, BoundSchedule):
            state = x * self.s if self.kind == "exploding" else x
            weight = weight.weight(state, self.stats(x, cond, uncond))
        if self.stepper.record:
            self.stepper.weights[self.index] = per_sample(weight, x)
        return weight

    def stats(self, x: Tensor, cond: Tensor, uncond: Tensor) -> Tensor:
        """The [B, 5] `geometric_stats` that a learned schedule sees."""
        (s, t), kind, backend = self.seen, self.kind, self.stepper.backend
        if self.stepper.prediction == "denoised":
            scale = self.s if kind == "exploding" else 1
            cond, uncond = ((denoised.float() - scale * x) / (1 - self.s) for denoised in (cond, uncond))
        elif kind == "exploding":
            cond, uncond = (x - noise.float() / self.s for noise in (cond, uncond))
        elif kind == "flow":
            return geometric_stats(x, cond, uncond, sigma=1 - s, sigma_next=1 - t, backend=backend)
        return geometric_stats(x, cond, uncond, s=s, t=t, backend=backend)

    @property
    def _as_seen(self) -> bool:
        """Whether the step's own times and outputs are those that its statistics are made of."""
        return self.seen == (self.s, self.t) and self.kind != "exploding" and self.stepper.prediction == "velocity"

    def _needed(self, cond: Tensor, uncond: Tensor | None) -> Tensor:
        if not self.guided:
            return cond
        if uncond is None:
            raise ValueError(f"step {self.index} is guided, so it needs uncond: run that pass whenever step.guided")
        return uncond

    def _options(self, x: Tensor, cond: Tensor, uncond: Tensor | None) -> dict[str, Any]:
        stepper, uncond = self.stepper, self._needed(cond, uncond)
        in_kernel = self._as_seen and not stepper.record
        options = {
            "omega": self.omega if in_kernel else self.weight(x, cond, uncond),
            "rule": stepper.rule,
            "prediction": stepper.prediction,
            "backend": stepper.backend,
        }
        if self.kind == "times":
            return options | {"s": self.s, "t": self.t}
        return options | {"sigma": self.sigma, "sigma_next": self.sigma_next}
