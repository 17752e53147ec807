"""The times of a trajectory. Sigmas of either kind become the paper's times here: 0 is noise, and 1 is data."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

Span = tuple[float, float]  # a step's s and t
Numbers = Iterable[float] | Tensor


@dataclass(frozen=True)
class Grid:
    """The N + 1 ends of N steps. If `exploding`, the state is `data + sigma * noise`, and otherwise a flow's."""

    times: list[float]
    sigmas: list[float]
    exploding: bool

    def forward_spans(self) -> list[Span]:
        """The spans that a learned schedule is asked about, which must go forward.

        Second-order solvers repeat a time and restarts go back, so each span ends at the next later time.
        """
        return [(s, next((t for t in self.times[i:] if t > s), 1.0)) for i, s in enumerate(self.times[:-1])]


def _checked(name: str, values: Numbers, limit: float) -> list[float]:
    if isinstance(values, Tensor) and values.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(values.shape)}: pass one list for the whole batch")
    numbers = [float(value) for value in (values.tolist() if isinstance(values, Tensor) else values)]
    if len(numbers) < 2:
        raise ValueError(f"{name} must hold both ends of every step, so at least two numbers, got {numbers}")
    for index, number in enumerate(numbers):
        if not (math.isfinite(number) and 0 <= number <= limit):
            raise ValueError(f"{name} must be finite and lie in [0, {limit:g}], but {name}[{index}] is {number}")
    return numbers


def make_grid(times: Numbers | None, sigmas: Numbers | None, exploding: bool | None = None) -> Grid:
    if times is not None and sigmas is None:
        ends = _checked("times", times, 1)
        return Grid(ends, [1 - s for s in ends], False)
    if sigmas is None or times is not None:
        raise TypeError("pass exactly one of times (0 is noise) and sigmas (0 is data)")
    ends = _checked("sigmas", sigmas, 1 if exploding is False else math.inf)
    return grid_from_sigmas(ends, bool(exploding) or max(ends) > 1)


def grid_from_sigmas(sigmas: list[float], exploding: bool) -> Grid:
    return Grid([1 / (1 + sigma) if exploding else max(1 - sigma, 0.0) for sigma in sigmas], sigmas, exploding)


def shifted[Time: (float, Tensor)](time: Time, shift: float) -> Time:
    """diffusers' shift of a time. `1 / shift` undoes it."""
    return time / (time + shift * (1 - time))


def time_grid(steps: int | Sequence[float], shift: float = 1.0) -> list[float]:
    """The times of a sampling run. `shift` above 1 crowds them toward the noise, as diffusers' does."""
    if not shift > 0:
        raise ValueError(f"shift must be positive, got {shift}")
    times = [i / max(steps, 1) for i in range(steps + 1)] if isinstance(steps, int) else [float(t) for t in steps]
    if len(times) < 2 or not all(0 <= s < t <= 1 for s, t in itertools.pairwise(times)):
        raise ValueError(f"steps must be a count of at least 1, or times that rise within [0, 1], got {steps}")
    return [shifted(t, shift) for t in times] if shift != 1 else times
