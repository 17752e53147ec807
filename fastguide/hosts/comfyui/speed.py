"""The settings of the Speed node, and the plans that it keeps on disk, one for each architecture."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastguide.plans import storage
from fastguide.plans.plan import Plan, load_plan
from fastguide.plans.planner import Planner
from fastguide.runtime.fingerprints import fingerprint

MAKER = "ComfyUI"  # in the backbone of a plan that was learned here
_Stamp = tuple[int, int] | None
# Each folder's plan, which holds its fits, with the stamp of its file and the recordings that the file has.
_loaded: dict[Path, tuple[_Stamp, Plan, tuple[Any, ...]]] = {}


def describe(patcher: Any) -> dict[str, Any]:
    """A model's architecture, which neither other weights, a LoRA nor compiling changes."""
    model = patcher.model
    network = getattr(model.diffusion_model, "_orig_mod", model.diffusion_model)
    settings = {k: v for k, v in model.model_config.unet_config.items() if isinstance(v, int | str | list | tuple)}
    config = {"model": type(model).__name__, "predicts": model.model_type.name, "settings": settings}
    config["weights"] = sum(weight.numel() for weight in network.parameters())
    return {"class": f"{MAKER} {type(network).__name__}", "config": json.loads(json.dumps(config, default=str))}


def _stamp(folder: Path) -> _Stamp:
    path = folder / storage.SETTINGS_FILE
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None


def _plan_in(folder: Path) -> Plan:
    """It follows the folder, so that deleting that makes the node learn anew."""
    if folder not in _loaded or _loaded[folder][0] != _stamp(folder):
        try:
            plan = load_plan(folder) if (stamp := _stamp(folder)) else Plan()
        except ValueError as error:
            raise ValueError(f"{error}. Move or delete that folder, and Fastguide Speed learns anew") from error
        _loaded[folder] = stamp, plan, plan.calibration.recordings
    return _loaded[folder][1]


@dataclass(frozen=True)
class Speed:
    speed: float
    max_error: float
    home: Path  # of the plans
    chosen: Path | None = None  # a saved plan, in place of the one that is learned

    def _folder(self, backbone: dict[str, Any]) -> Path:
        name = re.sub(r"\W+", "-", backbone["config"]["model"])
        return self.home / f"{name}-{fingerprint(json.dumps(backbone, sort_keys=True))[:10]}"

    def planner(self, patcher: Any) -> Planner:
        backbone = describe(patcher)
        if self.chosen is None:
            plan = _plan_in(self._folder(backbone))
            plan.calibration.backbone = backbone
            return Planner(None, plan, self.speed, self.max_error)
        # diffusers describes a model in other words, so only a run's own checks can tell if its plan is for another.
        if (
            (made_for := (plan := _plan_in(self.chosen)).backbone)
            and made_for != backbone
            and MAKER in made_for["class"]
        ):
            raise ValueError(f"the plan {self.chosen.name} was learned on another architecture than this model's")
        return Planner(plan, None, self.speed, self.max_error)

    def keep(self, patcher: Any, planner: Planner) -> list[str]:
        """Saves what a run has learned. Returns what to tell the user if that fails."""
        if not planner.learns:
            return []
        _, plan, saved = _loaded[folder := self._folder(describe(patcher))]
        if plan.calibration.recordings is not saved:
            try:
                plan.save(folder)
            except OSError as error:
                return [f"The plan lasts only until a restart: {error}."]
            _loaded[folder] = _stamp(folder), plan, plan.calibration.recordings
        return []
