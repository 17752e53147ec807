"""Guidance weights that change along the trajectory."""

from fastguide.schedules.base import Provenance, Schedule, load_schedule
from fastguide.schedules.convolutional import ConvSchedule
from fastguide.schedules.dial import DialSchedule
from fastguide.schedules.fixed import ClampLinear, Constant, FixedSchedule, Interval
from fastguide.schedules.learned import LearnedSchedule
from fastguide.schedules.network import BoundSchedule, NetworkSchedule

__all__ = [
    "BoundSchedule",
    "ClampLinear",
    "Constant",
    "ConvSchedule",
    "DialSchedule",
    "FixedSchedule",
    "Interval",
    "LearnedSchedule",
    "NetworkSchedule",
    "Provenance",
    "Schedule",
    "load_schedule",
]
