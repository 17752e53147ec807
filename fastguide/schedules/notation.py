"""Schedules as text, for the command line."""

import dataclasses
import math
from pathlib import Path

from fastguide.schedules.base import Schedule, load_schedule
from fastguide.schedules.fixed import Constant, FixedSchedule


def parse_schedule(text: str) -> Schedule:
    """`6.5`, `interval:12.5,0.1,0.9`, `clamp-linear:15,4`, or a folder or hf:// name, with `@0.8` for a strength."""
    kind, _, numbers = text.partition(":")
    fixed = Schedule.kinds.get(kind.strip().lower())
    if numbers and fixed is not None and issubclass(fixed, FixedSchedule):
        names, values = [field.name for field in dataclasses.fields(fixed)], [_number(n) for n in numbers.split(",")]
        if len(values) != len(names) or any(map(math.isnan, values)):
            raise ValueError(f"write {kind}:{','.join(name.upper() for name in names)} with numbers, not {text!r}")
        return fixed(*values)
    if Path(text).exists():
        return load_schedule(text)
    if not math.isnan(_number(text)):
        return Constant(_number(text))
    source, _, strength = text.rpartition("@")
    if source and not math.isnan(_number(strength)):
        return load_schedule(source).at_strength(_number(strength))
    return load_schedule(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
