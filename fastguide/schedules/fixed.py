"""The hand-set schedules, whose weight depends on the source time alone."""

import math
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from fastguide.schedules.base import Provenance, Schedule, checked_strength
from fastguide_kernels.operands import Scalar

# 1 - 0.9 falls short of 0.1, by more in fp32. This slack puts a time on the same side of a bound in both conventions.
TIME_SLACK = 1e-6


@dataclass(frozen=True)
class FixedSchedule(Schedule):
    omega: float

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, got {type(value).__name__}")
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite, got {value}")
            object.__setattr__(self, name, float(value))

    def weight(self, s: Scalar) -> Scalar:
        """omega for a step that starts at `s`, with noise at 0."""
        raise NotImplementedError

    def bind(self, embedding: Tensor) -> Self:
        """Itself: the weight does not depend on the prompt."""
        return self

    def arguments(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Constant(FixedSchedule, kind="constant"):
    """Ordinary classifier-free guidance."""

    def weight(self, s: Scalar) -> Scalar:
        return self.omega


@dataclass(frozen=True)
class Interval(FixedSchedule, kind="interval"):
    """`omega` where start <= s <= stop, and no guidance elsewhere (Kynkaanniemi et al. 2024)."""

    start: float
    stop: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.start <= self.stop <= 1:
            raise ValueError(
                f"an interval needs 0 <= start <= stop <= 1 (0 is noise), got {self.start} and {self.stop}"
            )

    def weight(self, s: Scalar) -> Scalar:
        return self.omega * ((s >= self.start - TIME_SLACK) & (s <= self.stop + TIME_SLACK))


@dataclass(frozen=True)
class ClampLinear(FixedSchedule, kind="clamp-linear"):
    """max(floor, 2 * omega * s), which rises toward the data (Wang et al. 2024)."""

    floor: float

    def weight(self, s: Scalar) -> Scalar:
        ramp = 2 * self.omega * s
        return ramp.clamp(min=self.floor) if isinstance(ramp, Tensor) else max(ramp, self.floor)


@dataclass(frozen=True)
class IntervalDial(Interval, kind="interval-dial"):
    """An interval whose weight is 0 at strength 0, `middle` at 0.5 and `strongest` at 1.

    Training leaves one where the learned schedule did worse, so it records what it was chosen for, as that does.
    """

    middle: float
    strongest: float

    def made_for(self, provenance: Provenance) -> Self:
        marked = replace(self)
        object.__setattr__(marked, "provenance", provenance)
        return marked

    def at_strength(self, k: float) -> Self:
        rise = 2 * checked_strength(k)
        omega = self.middle * min(rise, 1) + (self.strongest - self.middle) * max(rise - 1, 0)
        return replace(self, omega=omega).made_for(self.provenance)

    @classmethod
    def restore(cls, arguments: dict[str, Any], folder: Path, provenance: Provenance) -> Self:
        return cls(**arguments).made_for(provenance)
