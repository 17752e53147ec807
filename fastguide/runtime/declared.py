"""Settings as dataclass fields that carry their help and their limits. This module imports no torch."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any


def setting(default: Any, help: str, low: float = 0, high: float = math.inf, choices: tuple[str, ...] = ()) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "choices": choices})


@dataclass(frozen=True)
class Checked:
    """Checks each field against its type and the limits that `setting` gave it."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, limits = getattr(self, field.name), field.metadata
            kind: Any = field.type
            if not isinstance(value, (int | float) if kind is float else kind):
                raise TypeError(f"{field.name} must be of type {kind.__name__}, got {value!r}")
            if limits["choices"] and value not in limits["choices"]:
                raise ValueError(f"{field.name} must be one of {', '.join(limits['choices'])}, got {value!r}")
            if kind is not str and not (limits["low"] <= value <= limits["high"] and math.isfinite(value)):
                raise ValueError(f"{field.name} must lie in [{limits['low']:g}, {limits['high']:g}], got {value}")
