"""The weight of one step, from whatever a caller may pass for it."""

import math
from typing import Any

import torch
from torch import Tensor

from fastguide.schedules import BoundSchedule, Constant, FixedSchedule, NetworkSchedule, Schedule
from fastguide.step.arguments import checked_weight
from fastguide_kernels.operands import Convention, Network, Scalar

Weight = Scalar | Schedule | BoundSchedule


def is_timed(omega: Any) -> bool:
    """Whether the weight depends on the time, which must then be a flow's."""
    return type(omega) is not float and isinstance(omega, (Schedule, BoundSchedule)) and type(omega) is not Constant


def given_weight(omega: Any, guidance_scale: Any, x: Tensor) -> tuple[Scalar, float]:
    """A number or tensor, and the offset that makes it omega."""
    if (omega is None) == (guidance_scale is None):
        raise TypeError("pass exactly one of omega and guidance_scale (which is omega + 1)")
    if omega is None:
        return checked_weight("guidance_scale", guidance_scale, x), -1.0
    return checked_weight("omega", omega, x), 0.0


def step_weight(
    omega: Any, guidance_scale: Any, x: Tensor, start: Scalar, end: Scalar, convention: Convention
) -> tuple[Scalar | Network, float]:
    """As `given_weight`, where omega may be a schedule too."""
    if guidance_scale is None:
        if type(omega) is float and -math.inf < omega < math.inf:
            return omega, 0.0
        if type(omega) is BoundSchedule:
            return omega.operand(x, start, end, convention), 0.0
        if isinstance(omega, FixedSchedule):
            s = convention.time(start)
            omega = omega.weight(s)
            if isinstance(omega, Tensor) and isinstance(s, Tensor):
                # A sigma above 1 on the device cannot be refused without a wait, and must not pass for "no guidance".
                return torch.where(s < 0, torch.nan, omega), 0.0
        elif isinstance(omega, NetworkSchedule):
            raise TypeError("a learned schedule needs its prompts: pass omega=schedule.bind(embedding)")
    return given_weight(omega, guidance_scale, x)
