"""One step of a trajectory: its times and its weight, and the arithmetic on the model's outputs there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastguide.sampling.coefficients import Coefficients, Predicts, coefficients
from fastguide.sampling.grid import Grid, Span
from fastguide.sampling.guidance import Guidance, StepWeight, per_sample
from fastguide.sampling.windows import Slid
from fastguide.schedules import BoundSchedule
from fastguide.step.calls import combine
from fastguide.step.linear import Mix, linear_stats, linear_step


@dataclass(frozen=True, eq=False)
class Step:
    """One step of a `Stepper`, from `s` to `t`, or from `sigma` to `sigma_next`: `x = step(x, cond, uncond)`.

    `rows` holds the indices of the samples that it guides, or is None if it treats all alike. The other samples may
    have any finite `uncond`.
    """

    index: int
    s: float
    t: float
    sigma: float
    sigma_next: float
    omega: StepWeight
    rows: Tensor | None
    seen: Span  # the span that a learned schedule is asked about
    coefficients: Coefficients
    guidance: Guidance
    log: dict[int, Tensor] | None = None  # receives the step's [B] weights

    @property
    def guided(self) -> bool:
        """Whether the step needs the unconditional pass."""
        return not isinstance(self.omega, float) or self.omega != 0

    def passes(self, batch: int) -> int:
        """How many samples of a batch the model must run, over both passes."""
        return batch + self.guided * (batch if self.rows is None else len(self.rows))

    def __call__(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
        """The state after a guided Euler step, in one pass over the [B, ...] latents."""
        return self._euler(x, cond, uncond)[0]

    def adjusted(self, x: Tensor, cond: Tensor, uncond: Tensor, adjust: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The next state, for a model that changes its guided prediction with `adjust(guided, cond)`."""
        return self.along(x, adjust(self.combine(x, cond, uncond), cond))

    def along(self, x: Tensor, guided: Tensor) -> Tensor:
        """The state after an Euler step on a prediction that is guided already."""
        return self._linear(x, guided, None, 0.0, Mix(1.0, self.coefficients.length))[0]

    def with_stats(self, x: Tensor, cond: Tensor, uncond: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and the `stats` of this one."""
        result, stats = self._euler(x, cond, uncond, with_stats=self._as_seen)
        return result, self.stats(x, cond, uncond) if stats is None else stats

    def combine(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
        """The guided prediction alone, of the kind that the model makes, for a solver of your own."""
        return self.at(self.weight(x, cond, uncond), x, cond, uncond)

    def at(self, weight: Tensor | float, x: Tensor, cond: Tensor, uncond: Tensor | None) -> Tensor:
        """`combine`, for a `weight` that is known."""
        rule, (state, output) = self.guidance.rule, self.coefficients.slope
        if uncond is None or not self.guided:
            return cond
        if rule is not None and state:  # rules act on slopes
            return self._linear(x, cond, uncond, weight, Mix(-state / output, 1 / output))[0]
        return combine(cond, uncond, omega=weight, rule=rule, backend=self.guidance.backend)

    def weight(self, x: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor | float:
        """The step's weight: a number, or [B] of them."""
        weight, uncond = self.omega, self._needed(uncond)
        if isinstance(weight, BoundSchedule):
            assert uncond is not None
            scale = self.coefficients.to_flow
            weight = weight.weight(x if scale == 1 else x * scale, self.stats(x, cond, uncond))
        if self.log is not None:
            self.log[self.index] = per_sample(weight, x)
        return weight

    def stats(self, x: Tensor, cond: Tensor, uncond: Tensor) -> Tensor:
        """The [B, 5] `geometric_stats` that a learned schedule sees."""
        return linear_stats(x, cond, uncond, *self.seen, self.coefficients.velocity, self.guidance.backend)

    @property
    def _as_seen(self) -> bool:
        """Whether the step's own times and slope are those that its statistics are made of."""
        own_times = self.seen == (self.s, self.t) and not isinstance(self.omega, Slid)
        return own_times and self.coefficients.slope == self.coefficients.velocity

    def _needed(self, uncond: Tensor | None) -> Tensor | None:
        if self.guided and uncond is None:
            raise ValueError(f"step {self.index} is guided, so it needs uncond: run that pass whenever step.guided")
        return uncond if self.guided else None

    def _euler(self, x: Tensor, cond: Tensor, uncond: Tensor | None, **options: Any) -> tuple[Tensor, Tensor | None]:
        """A learned weight is left to the kernel where it can be."""
        omega = self.omega if self.log is None and self._as_seen else self.weight(x, cond, uncond)
        length = self.coefficients.length
        mix = None if length == self.t - self.s else Mix(1.0, length)
        return self._linear(x, cond, self._needed(uncond), omega, mix, **options)

    def _linear(
        self, x: Tensor, cond: Tensor, uncond: Tensor | None, omega: StepWeight, mix: Mix | None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        options |= {"prediction": self.coefficients.slope, "rule": self.guidance.rule, "backend": self.guidance.backend}
        return linear_step(x, cond, uncond, omega=omega, s=self.s, t=self.t, mix=mix, **options)


def make_steps(
    guidance: Guidance, grid: Grid, predicts: Predicts, log: dict[int, Tensor] | None = None, start: float | None = None
) -> list[Step]:
    """One for each span of `grid`, which may be a part of a run that began at the time `start`."""
    spans = grid.forward_spans()
    weights = guidance.along(spans, min(grid.times) if start is None else start)
    times, sigmas = grid.times, grid.sigmas
    return [
        Step(
            i,
            times[i],
            times[i + 1],
            sigmas[i],
            sigmas[i + 1],
            omega,
            rows,
            span,
            coefficients(predicts, grid, i),
            guidance,
            log,
        )
        for i, ((omega, rows), span) in enumerate(zip(weights, spans, strict=True))
    ]
