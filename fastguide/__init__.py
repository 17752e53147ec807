"""Fused classifier-free guidance steps and learned guidance schedules."""

import importlib
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `fastguide --help` does not wait for torch.
_HOMES = {
    "step.calls": ("guided_euler_step", "geometric_stats", "combine"),
    "step.rules": ("Rescale", "ZeroStar", "APG"),
    "schedules": ("Schedule", "Constant", "Interval", "ClampLinear", "LearnedSchedule", "load_schedule"),
    "schedules.fixed": ("FixedSchedule",),
    "schedules.network": ("BoundSchedule",),
    "sampling.euler": ("sample",),
    "sampling.stepper": ("Stepper",),
    "sampling.step": ("Step",),
    "plans.plan": ("Plan", "load_plan"),
    "hosts.diffusers.guide": ("guide", "enable", "disable"),
    "hosts.samplers": ("guide_sampler",),
    "hosts.diffusers.guider": ("Guider",),
    "training.loop": ("train", "TrainingDiverged"),
    "workflows.trial": ("try_plan",),
    "workflows.train_pipeline": ("train_pipeline",),
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = [name for name in _MODULE_OF if name not in ("Guider", "train_pipeline", "try_plan")]  # which need extras

if TYPE_CHECKING:
    from fastguide.hosts.diffusers.guide import disable, enable, guide
    from fastguide.hosts.diffusers.guider import Guider
    from fastguide.hosts.samplers import guide_sampler
    from fastguide.plans.plan import Plan, load_plan
    from fastguide.sampling.euler import sample
    from fastguide.sampling.step import Step
    from fastguide.sampling.stepper import Stepper
    from fastguide.schedules import ClampLinear, Constant, Interval, LearnedSchedule, Schedule, load_schedule
    from fastguide.schedules.fixed import FixedSchedule
    from fastguide.schedules.network import BoundSchedule
    from fastguide.step.calls import combine, geometric_stats, guided_euler_step
    from fastguide.step.rules import APG, Rescale, ZeroStar
    from fastguide.training.loop import TrainingDiverged, train
    from fastguide.workflows.train_pipeline import train_pipeline
    from fastguide.workflows.trial import try_plan


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fastguide' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fastguide.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
