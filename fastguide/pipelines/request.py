"""What a block of `fg.guide` was asked for, and what it answers."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fastguide.pipelines.identity import check_architecture, check_backbone, schedule_of
from fastguide.plans.plan import Plan, check_plans
from fastguide.sampling.weights import Omega, resolve
from fastguide.schedules import BoundSchedule, Constant, NetworkSchedule
from fastguide.step.rules import GuidanceRule, check_rule


class Refusal(Exception):
    """Why a pipeline's loop cannot be guided. It reaches the user as a `TypeError` that names the class."""

    def of(self, kind: type) -> TypeError:
        return TypeError(f"fg.guide does not handle {kind.__name__}: {self}")


@dataclass
class Report:
    """What the latest call did. `times` and `weights`, [B] for each step, are kept only with `record=True`."""

    rows: int = 0  # samples through the denoiser, over all steps and both passes
    times: list[float] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)

    def clear(self) -> None:
        self.rows, self.times, self.weights = 0, [], []


@dataclass(frozen=True)
class Request:
    omega: Omega | None  # None leaves the call's own guidance
    rule: GuidanceRule | None
    record: bool
    plan: Plan | None = None
    calibrate: Plan | None = None
    guider: str = ""  # names the guidance of a pipeline that has a guider, for a plan
    report: Report = field(default_factory=Report)

    @property
    def planned(self) -> bool:
        return self.plan is not None or self.calibrate is not None

    @property
    def watched(self) -> bool:
        """Whether the call's own combination of its passes has to be found."""
        return self.omega is not None or self.rule is not None or self.record or (self.planned and not self.guider)

    @property
    def constant(self) -> float | None:
        return self.omega.omega if type(self.omega) is Constant else None

    @property
    def learned(self) -> bool:
        return isinstance(self.omega, NetworkSchedule | BoundSchedule)

    @property
    def per_sample(self) -> bool:
        return self.learned or isinstance(self.omega, Tensor)

    @property
    def timed(self) -> bool:
        return self.omega is not None and self.constant is None and not isinstance(self.omega, Tensor)

    @property
    def negative_prompt(self) -> str | None:
        """The one that the schedule was trained with."""
        return schedule.provenance.negative_prompt if (schedule := schedule_of(self.omega)) else None

    def for_batch(self, like: Tensor, prompts: int | None, embedding: Any) -> Omega | None:
        """`omega` for the samples of `like`, which belong to `prompts` prompts in turn."""
        omega = self.omega
        if isinstance(omega, Tensor) and omega.ndim == 1 and len(omega):
            if len(omega) != (prompts or len(omega)) or len(like) % len(omega):
                raise ValueError(
                    f"omega has {len(omega)} weights for {prompts or len(like)} prompts: give one a prompt"
                )
            omega = omega.repeat_interleave(len(like) // len(omega))
        return None if omega is None else resolve(omega, like, embedding)


def make_request(
    pipe: Any,
    omega: Omega | None,
    rule: GuidanceRule | None,
    record: bool,
    plan: Plan | None = None,
    calibrate: Plan | None = None,
) -> Request:
    """Refuses arguments of the wrong kind, and a schedule or plan for another backbone."""
    if isinstance(omega, Tensor) and (omega.ndim == 0 or (omega.numel() and not omega.any())):
        omega = float(omega.flatten()[0])
    if not (omega is None or callable(omega) or isinstance(omega, Tensor) or schedule_of(omega)):
        omega = Constant(omega)  # type: ignore[arg-type]
    check_rule(rule)
    check_backbone(omega, pipe)
    check_plans(plan, calibrate)
    if known := plan or calibrate:
        check_architecture(known.backbone, pipe, "the plan was calibrated")
    return Request(omega, rule, record, plan, calibrate)
