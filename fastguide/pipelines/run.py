"""The guidance of one pipeline call: which passes each step needs, and how their outputs combine."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fastguide.pipelines.families import Arguments, Family, embed, family_named
from fastguide.pipelines.identity import check_backbone, denoisers, schedule_of
from fastguide.sampling.guidance import Span, guided_rows, guided_velocity, per_sample, resolve, weight_at
from fastguide.schedules import BoundSchedule, Constant, Schedule
from fastguide.step.calls import Weight, guided_euler_step
from fastguide.step.rules import GuidanceRule, check_rule


@dataclass
class Report:
    """What the latest call did. `times` and `weights`, [B] for each step, are kept only with `record=True`."""

    rows: int = 0  # samples through the denoiser, over all steps and both passes
    times: list[float] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    family: Family
    omega: Weight
    rule: GuidanceRule | None
    record: bool
    report: Report = field(default_factory=Report)


def make_request(pipe: Any, omega: Weight, rule: GuidanceRule | None, record: bool) -> Request:
    """Refuses an unknown pipeline, a weight or rule of the wrong kind, and a schedule for another backbone."""
    family = family_named(type(pipe).__name__)
    if not isinstance(omega, Tensor | BoundSchedule | Schedule):
        omega = Constant(omega)
    check_rule(rule)
    check_backbone(omega, pipe)
    return Request(family, omega, rule, record)


def intercept(module: Any, handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Callable[[], None]:
    """Sends the next call of `module` to `handler(module, args, kwargs)`. Returns a function that cancels this.

    A hook cannot skip a pass, and offloading rewrites `forward`, so the class is swapped. It is swapped back before
    the handler runs, so a compiled module sees nothing new.
    """
    original: type = type(module)

    def restore() -> None:
        object.__setattr__(module, "__class__", original)

    def call(*args: Any, **kwargs: Any) -> Any:
        restore()
        return handler(module, args, kwargs)

    def cancel() -> None:
        restore()
        module.__dict__.pop("_fastguide_call", None)

    module.__dict__["_fastguide_call"] = call
    object.__setattr__(module, "__class__", _intercepting(original))
    return cancel


@functools.cache
def _intercepting(original: type) -> type:
    return subclass_calling(
        original, lambda self, *args, **kwargs: self.__dict__.pop("_fastguide_call")(*args, **kwargs)
    )


def subclass_calling(original: type, call: Callable[..., Any]) -> type:
    return type(original.__name__, (original,), {"__call__": call, "__module__": original.__module__})


def _spans(scheduler: Any, timed: bool) -> list[Span]:
    """The paper's (s, t) for each step that the scheduler has left."""
    first, count = getattr(scheduler, "begin_index", None) or 0, len(scheduler.timesteps)
    if not (type(scheduler).__name__.startswith("FlowMatch") or scheduler.config.get("use_flow_sigmas")):
        if timed:
            raise ValueError(
                f"a schedule needs flow-matching sigmas, which this {type(scheduler).__name__} does not use"
            )
        return [(0.0, 1.0)] * (count - first)
    inverted = scheduler.config.get("invert_sigmas")
    times = [sigma if inverted else 1 - sigma for sigma in scheduler.sigmas.tolist()]
    # Second-order solvers repeat sigmas, so a step ends at the next different one.
    return [(s, next((t for t in times[i:] if t > s), 1.0)) for i, s in enumerate(times[first:count], first)]


class Run:
    def __init__(self, request: Request, pipe: Any, arguments: Arguments, prompts: int | None) -> None:
        """`arguments` are those of the first conditional pass, whose samples belong to `prompts` prompts in turn."""
        self.request, self.index = request, 0
        family, omega = request.family, request.omega
        x = family.latents(arguments[family.batched[0]])
        if isinstance(omega, Tensor) and omega.ndim == 1 and len(omega):
            if len(omega) != (prompts or len(omega)) or len(x) % len(omega):
                raise ValueError(f"omega has {len(omega)} weights for {prompts or len(x)} prompts: give one a prompt")
            omega = omega.to(x.device).repeat_interleave(len(x) // len(omega))
        self.omega = resolve(omega, x, lambda: embed(family.prompt(arguments)))
        self.spans = _spans(pipe.scheduler, schedule_of(omega) is not None and not isinstance(omega, Constant))
        self.inverted = bool(pipe.scheduler.config.get("invert_sigmas"))
        self.plan = guided_rows(self.omega, self.spans, x)
        skips = any(rows is not None for rows in self.plan)
        if skips and any(getattr(model, "is_cache_enabled", False) for model in denoisers(pipe)):
            raise ValueError("enable_cache() expects the same passes at every step, and this schedule skips some")
        request.report.rows, request.report.times, request.report.weights = 0, [], []

    @property
    def rows(self) -> Tensor | None:
        """The samples that this step guides, or None for all."""
        return self.plan[self.index]

    @property
    def guided(self) -> bool:
        return self.rows is None or len(self.rows) > 0

    def _weight(self, x: Tensor, v_cond: Tensor, v_uncond: Tensor) -> Tensor | float:
        span = self.spans[self.index]
        weight = weight_at(self.omega, x, v_cond, v_uncond, span, not self.inverted) if self.guided else 0.0
        if self.request.record:
            self.request.report.times.append(span[0])
            self.request.report.weights.append(per_sample(weight, x))
        return weight

    def velocity(self, x: Tensor, v_cond: Tensor, v_uncond: Tensor) -> Tensor:
        weight = self._weight(x, v_cond, v_uncond)
        return guided_velocity(x, v_cond, v_uncond, weight, self.request.rule) if self.guided else v_cond.to(x.dtype)

    def adjusted_velocity(self, x: Tensor, v_cond: Tensor, v_uncond: Tensor) -> Tensor:
        velocity, adjust = self.velocity(x, v_cond, v_uncond), self.request.family.adjust
        return adjust(velocity, v_cond) if adjust and self.guided else velocity

    def euler_step(self, x: Tensor, v_cond: Tensor, v_uncond: Tensor) -> Tensor:
        s, t = self.spans[self.index]
        if self.request.family.adjust is not None:
            return x.add(self.adjusted_velocity(x, v_cond, v_uncond), alpha=s - t)
        if self.request.record:
            self._weight(x, v_cond, v_uncond)
        omega, rule = (self.omega, self.request.rule) if self.guided else (0.0, None)
        return guided_euler_step(x, v_cond, v_uncond, omega=omega, sigma=1 - s, sigma_next=1 - t, rule=rule)


def take_rows(family: Family, arguments: Arguments, rows: slice | Tensor) -> Arguments:
    def pick(value: Any) -> Any:
        if isinstance(value, list) and isinstance(rows, Tensor):
            return [value[row] for row in rows.tolist()]
        return value if value is None else value[rows]

    return arguments | {name: pick(arguments[name]) for name in family.batched if name in arguments}
