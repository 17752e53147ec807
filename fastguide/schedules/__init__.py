"""Guidance weights that change along the trajectory."""

from fastguide.schedules.base import Provenance, Schedule, load_schedule
from fastguide.schedules.fixed import ClampLinear, Constant, FixedSchedule, Interval
from fastguide.schedules.learned import BoundSchedule, LearnedSchedule

__all__ = [
    "BoundSchedule",
    "ClampLinear",
    "Constant",
    "FixedSchedule",
    "Interval",
    "LearnedSchedule",
    "Provenance",
    "Schedule",
    "load_schedule",
]
