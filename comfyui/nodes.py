"""The two nodes: their inputs, and the folders under `models/fastguide`. `fastguide.hosts.comfyui` runs them."""

import functools
import logging
import sys
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths

import fastguide as fg
from fastguide.hosts.comfyui.patch import Patch, patched
from fastguide.hosts.comfyui.speed import Speed, stamp
from fastguide.plans.planner import MAX_ERROR
from fastguide.sampling.guidance import Guidance

AUTOMATIC = "automatic"
HAND_SET = {
    "interval": lambda omega, start, stop, floor: fg.Interval(omega, start, stop),
    "constant": lambda omega, start, stop, floor: fg.Constant(omega),
    "clamp-linear": lambda omega, start, stop, floor: fg.ClampLinear(omega, floor),
}
RULES = {"none": None, "Rescale": fg.Rescale(), "CFG-Zero*": fg.ZeroStar(), "APG": fg.APG()}
MODEL = ("MODEL", {"tooltip": "It is not changed: the node gives a patched clone."})


def _home(kind: str) -> Path:
    return Path(folder_paths.models_dir, "fastguide", f"{kind}s")


for _kind in ("plan", "schedule"):
    folder_paths.add_model_folder_path(f"fastguide_{_kind}s", str(_home(_kind)))


def _saved(kind: str) -> dict[str, Path]:
    """By name. `extra_model_paths.yaml` may add further folders. None takes the name of a built-in choice."""
    homes = map(Path, [*folder_paths.get_folder_paths(f"fastguide_{kind}s"), _home(kind)])
    folders = (path.parent for home in homes for path in sorted(home.glob(f"*/{kind}.json")))
    return {folder.name + " (saved)" * (folder.name in (AUTOMATIC, *HAND_SET)): folder for folder in folders}


def _chosen(kind: str, name: str) -> Path:
    if name not in (saved := _saved(kind)):
        raise ValueError(f"there is no {kind} named {name!r}: put its folder into {_home(kind)}")
    return saved[name]


def _stamp(kind: str, name: str) -> str:
    return str((folder := _saved(kind).get(name)) and stamp(folder / f"{kind}.json"))


def _say(node: str | None, text: str) -> None:
    """In the log, and on the node itself if there is a server."""
    logging.info("Fastguide: %s", text)
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is not None and node is not None:
        server.send_sync("fastguide.report", {"node": node, "text": text})  # to web/report.js


def _patched(model: Any, node: str | None, **settings: Any) -> tuple[Any]:
    interrupted = comfy.model_management.throw_exception_if_processing_interrupted
    return (patched(model, Patch(functools.partial(_say, node), interrupted, **settings)),)


def _number(default: float, least: float, most: float, step: float, tooltip: str) -> tuple[str, dict[str, Any]]:
    return "FLOAT", {"default": default, "min": least, "max": most, "step": step, "tooltip": tooltip}


def _choice(choices: list[str], tooltip: str) -> tuple[list[str], dict[str, Any]]:
    return choices, {"default": choices[0], "tooltip": tooltip}


class FastguideSpeed:
    DESCRIPTION = (
        "The same picture for a fraction of the model's passes. The first run is the stock one, and is learned from."
    )
    CATEGORY, FUNCTION, RETURN_TYPES = "fastguide", "patch", ("MODEL",)
    OUTPUT_TOOLTIPS = ("For any sampler node.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "model": MODEL,
            "speed": _number(2.0, 1, 10, 0.1, "2 runs at most half of the model's passes, and 3 a third."),
            "max_error": _number(
                MAX_ERROR,
                0.001,
                100,
                0.001,
                "Runs take more passes to keep the estimated error below it. 0.1 is 10%.",
            ),
        }
        plan = _choice([AUTOMATIC, *_saved("plan")], "A folder in models/fastguide/plans, in place of learning one.")
        return {"required": required, "optional": {"plan": plan}, "hidden": {"node": "UNIQUE_ID"}}

    @classmethod
    def IS_CHANGED(cls, plan: str = AUTOMATIC, **_: Any) -> str:
        return _stamp("plan", plan)

    def patch(
        self,
        model: Any,
        speed: float = 2.0,
        max_error: float = MAX_ERROR,
        plan: str = AUTOMATIC,
        node: str | None = None,
    ) -> tuple[Any]:
        chosen = None if plan == AUTOMATIC else _chosen("plan", plan)
        return _patched(model, node, speed=Speed(speed, max_error, _home("plan"), chosen))


class FastguideGuidance:
    DESCRIPTION = (
        "Guides each step by a schedule, in place of the sampler's cfg. Where its weight is 0, a pass is saved."
    )
    CATEGORY, FUNCTION, RETURN_TYPES = "fastguide", "patch", ("MODEL",)
    OUTPUT_TOOLTIPS = ("For KSampler or CFGGuider, whose own cfg is then ignored.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "model": MODEL,
            "schedule": _choice(
                [*HAND_SET, *_saved("schedule")], "Hand-set, or a folder in models/fastguide/schedules."
            ),
            "omega": _number(4.0, -1, 100, 0.1, "The weight of a hand-set schedule, which is cfg minus 1."),
            "start": _number(0.0, 0, 1, 0.01, "Where an interval starts: 0 is pure noise, and 1 the finished picture."),
            "stop": _number(0.6, 0, 1, 0.01, "Where an interval stops."),
            "floor": _number(1.0, 0, 100, 0.1, "The least weight of clamp-linear."),
            "strength": _number(
                0.5, 0, 1, 0.01, "Of a trained schedule: 0 is closest to the data, and 1 to the prompt."
            ),
            "rule": _choice(list(RULES), "Another way to combine the two passes, for high weights."),
        }
        return {"required": required, "hidden": {"node": "UNIQUE_ID"}}

    @classmethod
    def IS_CHANGED(cls, schedule: str = "", **_: Any) -> str:
        """ComfyUI keeps a node's output until this changes, as it does when the schedule is trained again."""
        return _stamp("schedule", schedule)

    def patch(
        self,
        model: Any,
        schedule: str = "interval",
        omega: float = 4.0,
        start: float = 0.0,
        stop: float = 0.6,
        floor: float = 1.0,
        strength: float = 0.5,
        rule: str = "none",
        node: str | None = None,
    ) -> tuple[Any]:
        if rule not in RULES:
            raise ValueError(f"rule must be one of {', '.join(RULES)}, got {rule!r}")
        if schedule in HAND_SET:
            made: Any = HAND_SET[schedule](omega, start, stop, floor)
        else:
            made = fg.load_schedule(_chosen("schedule", schedule))
            made = made if type(made).at_strength is fg.Schedule.at_strength else made.at_strength(strength)
        return _patched(model, node, guidance=Guidance(made, RULES[rule]))
