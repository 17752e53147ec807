"""What is known about each step's weight before the loop starts, so that no step waits for the device."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fastguide.sampling.grid import Grid, Span
from fastguide.sampling.windows import kept_inside
from fastguide.schedules import BoundSchedule, Constant, NetworkSchedule, Schedule
from fastguide.step.arguments import checked_weight
from fastguide.step.weights import Weight

Omega = Weight | Callable[[float], float]  # all that `omega=` takes for a whole trajectory
StepWeight = float | Tensor | BoundSchedule


def resolve(omega: Omega, x: Tensor, embedding: Callable[[], Tensor]) -> Omega:
    """`omega` ready for steps on `x`: on its device, and bound. `embedding` is called only for a learned schedule."""
    if isinstance(omega, NetworkSchedule):
        return omega.to(x.device).bind(embedding())
    return checked_weight("omega", omega, x) if isinstance(omega, Tensor) else omega


def of_time(omega: Any) -> Callable[[float], Any]:
    """A number, a hand-set schedule or a function, as a function of s."""
    if isinstance(omega, NetworkSchedule):
        raise TypeError("a learned schedule needs its prompts: pass omega=schedule.bind(embedding)")
    if isinstance(omega, Schedule) and hasattr(omega, "weight"):
        return omega.weight
    return omega if callable(omega) else Constant(omega).weight


def _number(weight: Any, s: float) -> float:
    if not (isinstance(weight, Real) or getattr(weight, "ndim", None) == 0) or not math.isfinite(weight):
        raise ValueError(f"omega must give one finite number at each time, but gave {weight!r} at s = {s:g}")
    return float(weight)


def settle(omega: Omega, grid: Grid) -> list[tuple[StepWeight, Tensor | None, Span]]:
    """For each step: its weight, which is 0.0 if it guides nobody; the samples that it guides, or None for all; and
    the span that a learned schedule is asked about."""
    spans = grid.forward_spans()
    if isinstance(omega, BoundSchedule):
        omega = kept_inside(omega, min(grid.times))
    return [(*weight, span) for weight, span in zip(_weights(omega, spans), spans, strict=True)]


def _weights(omega: Omega, spans: Sequence[Span]) -> list[tuple[StepWeight, Tensor | None]]:
    if isinstance(omega, Tensor):
        if omega.ndim > 1:
            raise ValueError(f"omega has shape {tuple(omega.shape)}: pass one value, or one for each sample")
        return _by_sample(omega, omega.reshape(1, -1)) * len(spans)
    if not isinstance(omega, BoundSchedule):
        function = of_time(omega)
        return [(_number(function(s), s), None) for s, _ in spans]
    gates = omega.gates(spans)
    steps = [(omega, None)] * len(spans) if gates is None else _by_sample(omega, gates)
    return [step if s < t else (0.0, None) for step, (s, t) in zip(steps, spans, strict=True)]


def _by_sample(omega: StepWeight, gates: Tensor) -> list[tuple[StepWeight, Tensor | None]]:
    """`gates` is [steps, B], and zero where a sample is not guided."""
    patterns = [tuple(step) for step in (gates != 0).tolist()]
    partial = {pattern for pattern in patterns if any(pattern) and not all(pattern)}
    rows = {pattern: torch.tensor(pattern).nonzero()[:, 0].to(gates.device) for pattern in partial}
    return [(omega if any(pattern) else 0.0, rows.get(pattern)) for pattern in patterns]


def per_sample(weight: Tensor | float, x: Tensor) -> Tensor:
    return x.new_zeros(len(x), dtype=torch.float32) + checked_weight("omega", weight, x)
