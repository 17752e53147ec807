"""The settings of the Speed node, and the plans that it keeps on disk, one for each architecture."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from fastguide.plans import storage
from fastguide.plans.course import Course
from fastguide.plans.plan import Plan, load_plan
from fastguide.plans.planner import Planner
from fastguide.runtime.fingerprints import fingerprint

MAKER = "ComfyUI"  # in the backbone of a plan that was learned here
LOCK_FILE, LOCK_SECONDS = ".lock", 10
Stamp = tuple[int, int] | None
_loaded: dict[Path, tuple[Stamp, Plan]] = {}  # each holds its fits, which take a moment to make


def describe(patcher: Any) -> dict[str, Any]:
    """A model's architecture, which neither other weights, a LoRA nor compiling changes."""
    model = patcher.model
    network = getattr(model.diffusion_model, "_orig_mod", model.diffusion_model)
    settings = {k: v for k, v in model.model_config.unet_config.items() if isinstance(v, int | str | list | tuple)}
    config = {"model": type(model).__name__, "predicts": model.model_type.name, "settings": settings}
    config["weights"] = sum(weight.numel() for weight in network.parameters())
    return {"class": f"{MAKER} {type(network).__name__}", "config": json.loads(json.dumps(config, default=str))}


def _renamed(course: Course, names: list[str]) -> Course:
    return replace(course, learned=fingerprint(course.learned, names)) if names else course


def set_apart(course: Course, company: list[str], switching: bool, planner: Planner) -> Course:
    """The course under a name that keeps it from learning with runs that are unlike it.

    Runs in the `company` of other nodes' CFG functions learn by themselves, since those may do anything. A run in which
    a prompt or a ControlNet is `switching` can use a plain run's recording. Its own would make a plain run's error four
    times as large.
    """
    calibration, steady = planner.calibration, _renamed(course, company)
    own = _renamed(steady, ["switching"] * switching)
    known = {each: found[0] for each in (own, steady) if (found := calibration.known(each))}
    # The earlier recording wins, so that later learning changes no picture.
    return min(known, key=lambda c: calibration.recordings.index(known[c]), default=own if planner.learns else course)


def stamp(path: Path) -> Stamp:
    """It changes whenever the file does."""
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None


def _plan_in(folder: Path, damaged: Callable[[Exception], None] | None = None) -> Plan:
    """It follows the folder, so that deleting that makes the node learn anew. With `damaged`, so does a fault."""
    now = stamp(folder / storage.SETTINGS_FILE)
    if folder not in _loaded or _loaded[folder][0] != now:
        try:
            plan = load_plan(folder) if now or not damaged else Plan()
        except (ValueError, OSError) as error:
            if damaged is None:
                raise
            damaged(error)
            plan = Plan()
        _loaded[folder] = now, plan
    return _loaded[folder][1]


@dataclass(frozen=True)
class Speed:
    speed: float
    max_error: float
    home: Path  # of the plans
    chosen: Path | None = None  # a saved plan, in place of the one that is learned

    def __post_init__(self) -> None:
        Planner(_plan_in(self.chosen) if self.chosen else None, None, self.speed, self.max_error)  # checks all three

    def _folder(self, backbone: dict[str, Any]) -> Path:
        name = re.sub(r"\W+", "-", backbone["config"]["model"])
        return self.home / f"{name}-{fingerprint(json.dumps(backbone, sort_keys=True))[:10]}"

    def planner(self, patcher: Any, remark: Callable[[str], None]) -> Planner:
        backbone = describe(patcher)
        if self.chosen is None:
            plan = _plan_in(self._folder(backbone), lambda error: remark(f"Fastguide learns anew, since it {error}"))
            plan.calibration.backbone = backbone
            planner = Planner(None, plan, self.speed, self.max_error)
        else:
            # diffusers describes a model in other words, so only a run's checks can tell if its plan is for another.
            made_for = (plan := _plan_in(self.chosen)).backbone or {}
            if str(made_for.get("class")).startswith(MAKER) and made_for != backbone:
                raise ValueError(f"the plan {self.chosen.name} was learned on another architecture than this model's")
            planner = Planner(plan, None, self.speed, self.max_error)
        planner.say = remark
        return planner

    def keep(self, planner: Planner) -> None:
        """Saves what `planner` knows, beside what another ComfyUI with the same models folder has learned since."""
        assert planner.calibration.backbone is not None
        (folder := self._folder(planner.calibration.backbone)).mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK_FILE, timeout=LOCK_SECONDS):
            plan = _plan_in(folder, lambda _: None)
            for recording in planner.calibration.recordings:
                plan.calibration.add(recording, planner.calibration.backbone, if_unknown=True)
            plan.save(folder)
            _loaded[folder] = stamp(folder / storage.SETTINGS_FILE), plan
