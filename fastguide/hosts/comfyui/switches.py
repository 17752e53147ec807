"""The steps at which something starts or stops in mid-run, so that earlier outputs no longer forecast later ones."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

Range = tuple[float, float]  # the highest and the lowest sigma at which a thing is on
# The names under which ComfyUI's own patches, and many that follow them, keep their range.
_HIGH, _LOW = (re.compile(rf"sigma_({end})|({end})_sigma") for end in ("start|hi", "end|lo"))


def _of_prompt(cond: dict[str, Any]) -> Iterator[Range]:
    """Its own, and those of its ControlNets and its hooks."""
    yield cond.get("timestep_start", math.inf), cond.get("timestep_end", 0.0)
    control = cond.get("control")
    while control is not None:
        yield getattr(control, "timestep_range", None) or (math.inf, 0.0)
        control = getattr(control, "previous_controlnet", None)
    for hook in getattr(cond.get("hooks"), "hooks", ()):
        for keyframe in hook.hook_keyframe.keyframes:
            yield keyframe.start_t, 0.0


def _variables(patch: Any) -> Iterator[tuple[str, Any]]:
    """An object's attributes, and what a function closes over."""
    yield from getattr(patch, "__dict__", {}).items()
    if closure := getattr(patch, "__closure__", None):
        for name, cell in zip(patch.__code__.co_freevars, closure, strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield name, cell.cell_contents


def _of_patches(value: Any, depth: int = 6) -> Iterator[Range]:
    """A patch cannot be asked for its range, so this goes by names. A wrong guess costs one pass."""
    if isinstance(value, dict | list) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _of_patches(item, depth - 1)
    elif callable(value):
        for name, sigma in _variables(value):
            if isinstance(sigma, float) and _HIGH.fullmatch(name):
                yield sigma, 0.0
            elif isinstance(sigma, float) and _LOW.fullmatch(name):
                yield math.inf, sigma


def switches(conds: dict[str, Any], model_options: dict[str, Any], sigmas: list[float]) -> set[int]:
    """Among calls at these sigmas, those whose prompts, ControlNets, hooks or patches differ from the call before."""
    ranges = [span for group in conds.values() for cond in group or () for span in _of_prompt(cond)]
    ends = [[*map(float, span)] for span in (*ranges, *_of_patches(model_options))]
    high, low = torch.tensor(ends).view(-1, 2).T  # in fp32, as ComfyUI compares them
    levels = torch.tensor(sigmas)[:, None]
    on = (levels <= high) & (levels >= low)
    return set(((on[1:] != on[:-1]).any(1).nonzero()[:, 0] + 1).tolist())
