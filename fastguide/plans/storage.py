"""A plan on disk: JSON for what it is, and safetensors for its recordings."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fastguide.plans.course import Array, Course
from fastguide.plans.recording import Recording
from fastguide.runtime.files import replacing
from fastguide.runtime.settings_file import read_settings

FORMAT_VERSION = 1
SETTINGS_FILE, ARRAYS_FILE = FILES = "plan.json", "plan.safetensors"


def _shapes(steps: int) -> dict[str, tuple[int, ...]]:
    of_course = dict.fromkeys(("times", "weights", "passes", "scales"), (steps,)) | {"solver": (steps + 1, steps + 1)}
    return of_course | {"gram": (3 * steps, 3 * steps), "responses": (steps, 3, 3)}


def write(folder: Path, facts: dict[str, Any], recordings: Sequence[Recording]) -> None:
    """Neither file replaces an older one until both are written."""
    arrays: dict[str, Array] = {}
    listed = []
    for number, recording in enumerate(recordings):
        course, parts = recording.course, vars(recording) | vars(recording.course)
        arrays |= {f"{number}.{name}": np.ascontiguousarray(parts[name]) for name in _shapes(len(course.times))}
        listed.append({"steps": len(course.times), **{name: parts[name] for name in ("samples", "output", "learned")}})
    content = safetensors.numpy.save(arrays)
    settings = {"format_version": FORMAT_VERSION, **facts, "recordings": listed, "sha256": _digest(content)}
    with replacing(folder / SETTINGS_FILE) as settings_path, replacing(folder / ARRAYS_FILE) as arrays_path:
        settings_path.write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
        arrays_path.write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _recording(number: int, entry: dict[str, Any], arrays: dict[str, Array]) -> Recording:
    shapes = _shapes(entry["steps"])
    parts = {name: arrays[f"{number}.{name}"].astype(np.float64) for name in shapes}
    sound = all(part.shape == shapes[name] and np.isfinite(part).all() for name, part in parts.items())
    if not (sound and entry["samples"] >= 1 and entry["steps"] >= 1):
        raise ValueError(f"its recording {number} is damaged")
    gram, responses = parts.pop("gram"), parts.pop("responses")
    course = Course(**parts, output=str(entry["output"]), learned=str(entry["learned"]))
    return Recording(course, entry["samples"], gram, responses)


def read(folder: Path) -> tuple[dict[str, Any], list[Recording]]:
    """What `write` was given. Any fault is a `ValueError`."""
    settings, path = read_settings(folder / SETTINGS_FILE, FORMAT_VERSION), folder / ARRAYS_FILE
    try:
        listed, digest = settings.pop("recordings"), settings.pop("sha256")
        if not listed:
            raise ValueError("it is empty: calibrate it first")
        if not path.is_file() or _digest(content := path.read_bytes()) != digest:
            raise ValueError(f"{ARRAYS_FILE} is missing, truncated or from another plan")
        arrays = safetensors.numpy.load(content)
        return settings, [_recording(number, entry, arrays) for number, entry in enumerate(listed)]
    except (KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"it is not a plan that fastguide wrote ({error!r})") from error
