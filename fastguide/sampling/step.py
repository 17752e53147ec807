"""One step of a `Stepper`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastguide.sampling.grid import Kind, Span
from fastguide.sampling.weights import StepWeight, per_sample
from fastguide.sampling.windows import Slid
from fastguide.schedules import BoundSchedule
from fastguide.step.calls import combine, geometric_stats, guided_euler_step

if TYPE_CHECKING:
    from fastguide.sampling.stepper import Stepper


@dataclass(frozen=True, eq=False)
class Step:
    """One step of a `Stepper`, from `s` to `t`, or from `sigma` to `sigma_next`: `x = step(x, cond, uncond)`.

    `rows` holds the indices of the samples that it guides, or is None if it treats all alike. The other samples may
    have any finite `uncond`.
    """

    stepper: "Stepper"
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

    def adjusted(self, x: Tensor, cond: Tensor, uncond: Tensor, adjust: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The next state, for a model that changes its guided velocity with `adjust(guided, cond)`."""
        return self.along(x, adjust(self.combine(x, cond, uncond), cond))

    def along(self, x: Tensor, velocity: Tensor) -> Tensor:
        return torch.add(x, velocity, alpha=self.t - self.s if self.kind == "times" else self.sigma_next - self.sigma)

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
        own_times = self.seen == (self.s, self.t) and not isinstance(self.omega, Slid)
        return own_times and self.kind != "exploding" and self.stepper.prediction == "velocity"

    def _needed(self, cond: Tensor, uncond: Tensor | None) -> Tensor:
        if not self.guided:
            return cond
        if uncond is None:
            raise ValueError(f"step {self.index} is guided, so it needs uncond: run that pass whenever step.guided")
        return uncond

    def guidance(self, x: Tensor, cond: Tensor, uncond: Tensor | None) -> dict[str, Any]:
        """The weight, rule and back end for a fused step. A learned weight is left to the kernel where it can be."""
        stepper, uncond = self.stepper, self._needed(cond, uncond)
        omega = self.omega if self._as_seen and not stepper.record else self.weight(x, cond, uncond)
        return {"omega": omega, "rule": stepper.rule, "backend": stepper.backend}

    def _options(self, x: Tensor, cond: Tensor, uncond: Tensor | None) -> dict[str, Any]:
        options = self.guidance(x, cond, uncond) | {"prediction": self.stepper.prediction}
        if self.kind == "times":
            return options | {"s": self.s, "t": self.t}
        return options | {"sigma": self.sigma, "sigma_next": self.sigma_next}
