"""What a call did."""

from dataclasses import dataclass, field

from torch import Tensor

from fastguide.plans.plan import Plan
from fastguide.plans.planner import Planner


@dataclass
class Report:
    """What the latest call did. `times` and `weights`, [B] for each step, are kept only with `record=True`."""

    rows: int = 0  # samples through the denoiser, over all steps and both passes
    error: float = 0.0  # the estimated distance from the stock latents, over their norm
    times: list[float] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    planner: Planner | None = field(default=None, repr=False)

    @property
    def plan(self) -> Plan | None:
        """The plan that was given, or all that has been learned so far. Later calls do not change it."""
        return self.planner.plan if self.planner else None

    def show(self, call: "Report") -> None:
        """Takes on the figures of a call that has ended. Each call counts by itself, since threads share a report."""
        vars(self).update(vars(call), planner=self.planner)
