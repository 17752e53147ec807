"""Keeps a learned schedule's window inside a run that starts late, as image-to-image does.

A window belongs to noise levels, and stays there under any shift. But a late run may start after it has closed, and
would go unguided. So a window that would open before the run does is slid later, as far as it can go. The schedule
is then asked about the times that it was trained on, as if the run were that much earlier.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fastguide.sampling.grid import Span, shifted, time_grid
from fastguide.schedules import BoundSchedule, DialSchedule

BINS = 64  # in which a window's opening is looked for. The share of its bin that lies inside gives its exact place.


@dataclass(frozen=True, eq=False)
class Slid(BoundSchedule):
    """Places are shares of the steps of the grid that the schedule was trained on, which has this `shift`."""

    shift: float
    window: float
    opens: Tensor  # [B], where each window was
    delay: Tensor  # [B]

    def _place(self, time: Tensor) -> Tensor:
        return shifted(time, 1 / self.shift) - self.delay

    def weight(self, x: Tensor, stats: Tensor) -> Tensor:
        remaining, length = stats[:, 3:].exp().unbind(1)
        s, t = (shifted(self._place(1 - remaining + dt), self.shift) for dt in (0, length))
        earlier = torch.stack([1 - s, t - s], dim=1).log()
        return super().weight(x, torch.cat([stats[:, :3], earlier], dim=1))

    def gates(self, spans: Sequence[Span]) -> Tensor:
        s, t = self._place(self.delay.new_tensor(spans).T[..., None])
        return (t.minimum(self.opens + self.window) - s.maximum(self.opens)).clamp(min=0) / (t - s).clamp(min=1e-12)


def kept_inside(omega: BoundSchedule, start: float) -> BoundSchedule:
    """`omega` for a run whose earliest time is `start`."""
    if not isinstance(omega.schedule, DialSchedule) or start == 0:
        return omega
    window, shift = omega.schedule.architecture.window, omega.schedule.architecture.shift
    gates = omega.gates(list(pairwise(time_grid(BINS, shift))))
    assert gates is not None
    first = (gates > 0).int().argmax(0)
    opens = (first + 1 - gates.gather(0, first[None])[0]) / BINS
    delay = (min(shifted(start, 1 / shift), 1 - window) - opens).clamp(min=0)
    return Slid(omega.schedule, omega.condition, shift, window, opens, delay) if delay.any() else omega
