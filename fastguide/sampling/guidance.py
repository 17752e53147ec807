"""`omega` and `rule` as one record, whatever form `omega` came in. It knows the weights before the loop starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from fastguide.runtime.fingerprints import fingerprint
from fastguide.sampling.grid import Span
from fastguide.sampling.windows import kept_inside
from fastguide.schedules import BoundSchedule, Constant, NetworkSchedule, Schedule
from fastguide.step.arguments import checked_weight
from fastguide.step.rules import GuidanceRule, check_rule
from fastguide.step.weights import Weight

Omega = Weight | Callable[[float], float]  # all that `omega=` takes for a whole trajectory
StepWeight = float | Tensor | BoundSchedule


@dataclass(frozen=True, eq=False)
class Guidance:
    omega: Any = None  # None, a [B] tensor, a function of s, or a schedule, which a number becomes
    rule: GuidanceRule | None = None
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_rule(self.rule)
        omega = self.omega
        if isinstance(omega, Tensor) and omega.ndim > 1:
            raise ValueError(f"omega has shape {tuple(omega.shape)}: pass one value, or one for each sample")
        if not (omega is None or callable(omega) or isinstance(omega, Tensor | Schedule | BoundSchedule)):
            object.__setattr__(self, "omega", Constant(omega))

    @property
    def schedule(self) -> Schedule | None:
        omega = self.omega
        return omega.schedule if isinstance(omega, BoundSchedule) else omega if isinstance(omega, Schedule) else None

    @property
    def constant(self) -> float | None:
        return self.omega.omega if type(self.omega) is Constant else None

    @property
    def learned(self) -> bool:
        return isinstance(self.omega, NetworkSchedule | BoundSchedule)

    @property
    def per_sample(self) -> bool:
        return self.learned or isinstance(self.omega, Tensor)

    @property
    def timed(self) -> bool:
        return self.omega is not None and self.constant is None and not isinstance(self.omega, Tensor)

    def name(self, **arguments: Any) -> str:
        """What tells one learned schedule from another, with some of its `arguments` set aside by fixing them.

        Any other omega is told by its weights, and so has no name. This waits for the device.
        """
        if not isinstance(schedule := self.schedule, NetworkSchedule):
            return ""
        own = {name: arguments.get(name, value) for name, value in schedule.arguments().items()}
        return fingerprint(own, schedule.head().float().flatten()[:64].tolist())

    def for_batch(self, x: Tensor, embedding: Callable[[], Tensor]) -> Self:
        """Ready for steps on `x`: on its device, and bound. `embedding` is called only for a learned schedule."""
        if isinstance(self.omega, NetworkSchedule):
            return replace(self, omega=self.omega.to(x.device).bind(embedding()))
        return replace(self, omega=checked_weight("omega", self.omega, x)) if isinstance(self.omega, Tensor) else self

    def along(self, spans: Sequence[Span], start: float) -> list[tuple[StepWeight, Tensor | None]]:
        """For steps of a run that begins at the time `start`: each weight, which is 0.0 if it guides nobody, and the
        samples that it guides, or None for all."""
        omega = self.omega
        if omega is None:
            return [(0.0, None)] * len(spans)
        if isinstance(omega, NetworkSchedule):
            raise TypeError("a learned schedule needs its prompts: pass omega=schedule.bind(embedding)")
        if isinstance(omega, Tensor):
            return _by_sample(omega, omega.reshape(1, -1)) * len(spans)
        if not isinstance(omega, BoundSchedule):
            function = omega.weight if isinstance(omega, Schedule) else omega  # type: ignore[attr-defined]
            return [(_number(function(s), s), None) for s, _ in spans]
        gates = (omega := kept_inside(omega, start)).gates(spans)
        steps = [(omega, None)] * len(spans) if gates is None else _by_sample(omega, gates)
        return [step if s < t else (0.0, None) for step, (s, t) in zip(steps, spans, strict=True)]


def _number(weight: Any, s: float) -> float:
    if not (isinstance(weight, Real) or getattr(weight, "ndim", None) == 0) or not math.isfinite(weight):
        raise ValueError(f"omega must give one finite number at each time, but gave {weight!r} at s = {s:g}")
    return float(weight)


def _by_sample(omega: StepWeight, gates: Tensor) -> list[tuple[StepWeight, Tensor | None]]:
    """`gates` is [steps, B], and zero where a sample is not guided."""
    patterns = [tuple(step) for step in (gates != 0).tolist()]
    partial = {pattern for pattern in patterns if any(pattern) and not all(pattern)}
    rows = {pattern: torch.tensor(pattern).nonzero()[:, 0].to(gates.device) for pattern in partial}
    return [(omega if any(pattern) else 0.0, rows.get(pattern)) for pattern in patterns]


def per_sample(weight: Tensor | float, x: Tensor) -> Tensor:
    return x.new_zeros(len(x), dtype=torch.float32) + checked_weight("omega", weight, x)
