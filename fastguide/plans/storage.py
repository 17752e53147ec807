"""A plan on disk: JSON for what it is, and safetensors for its recordings."""

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fastguide.plans.bands import BANDS
from fastguide.plans.course import MAX_STEPS, Array, Course
from fastguide.plans.recording import Recording
from fastguide.runtime.files import replacing
from fastguide.runtime.settings_file import read_settings

FORMAT_VERSION = 2
SETTINGS_FILE, ARRAYS_FILE = FILES = "plan.json", "plan.safetensors"
MAX_SAMPLES = 1 << 53
FACTS = ("output", "learned", "churn", "channels")  # of a course


def _shapes(steps: int, bands: int, channels: int) -> dict[str, tuple[int, ...]]:
    of_course = dict.fromkeys(("times", "weights", "passes", "scales"), (steps,)) | {"solver": (steps + 1, steps + 1)}
    of_bands = {"gram": (bands, 3 * steps, 3 * steps), "responses": (bands, steps, 3, 3), "elements": (bands,)}
    return of_course | of_bands | {"basis": (channels, channels)}


def write(folder: Path, facts: dict[str, Any], recordings: Sequence[Recording]) -> None:
    """Neither file replaces an older one until both are written."""
    arrays: dict[str, Array] = {}
    listed = []
    for number, recording in enumerate(recordings):
        course, parts = recording.course, vars(recording) | vars(recording.course)
        arrays |= {f"{number}.{name}": np.ascontiguousarray(parts[name]) for name in _shapes(0, 0, 0)}
        listed.append({"steps": len(course.times), **{name: parts[name] for name in ("samples", "second_run", *FACTS)}})
    content = safetensors.numpy.save(arrays)
    settings = {"format_version": FORMAT_VERSION, **facts, "recordings": listed, "sha256": _digest(content)}
    with replacing(folder / SETTINGS_FILE) as settings_path, replacing(folder / ARRAYS_FILE) as arrays_path:
        settings_path.write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
        arrays_path.write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _from_format_1(number: int, entry: dict[str, Any], arrays: dict[str, Array]) -> None:
    """It knew only deterministic samplers, which have one band."""
    entry |= {"churn": 0.0, "channels": 0, "second_run": True}
    arrays |= {f"{number}.{name}": arrays[f"{number}.{name}"][None] for name in ("gram", "responses")}
    arrays |= {f"{number}.elements": np.ones(1), f"{number}.basis": np.eye(0)}


def _is_count(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def _recording(number: int, entry: dict[str, Any], arrays: dict[str, Array]) -> Recording:
    parts: dict[str, Any] = {name: arrays[f"{number}.{name}"].astype(np.float64) for name in _shapes(0, 0, 0)}
    shapes = _shapes(entry["steps"], 1 if parts["elements"].size == 1 else BANDS, entry["channels"])
    sound = (
        all(part.shape == shapes[name] and np.isfinite(part).all() for name, part in parts.items())
        and _is_count(entry["samples"], 1, MAX_SAMPLES)
        and _is_count(entry["steps"], 1, MAX_STEPS)
        and _is_count(entry["channels"], entry["churn"] > 0, MAX_SAMPLES)
        and 0 <= entry["churn"] < math.inf
        and isinstance(entry["output"], str)
        and isinstance(entry["learned"], str)
        and isinstance(entry["second_run"], bool)
    )
    if not sound:
        raise ValueError(f"its recording {number} is damaged")
    sums = {name: parts.pop(name) for name in ("gram", "responses", "elements", "basis")}
    course = Course(**parts, **{name: entry[name] for name in FACTS})
    return Recording(course, entry["samples"], **sums, second_run=entry["second_run"])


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
        for number, entry in enumerate(listed if settings["format_version"] == 1 else ()):
            _from_format_1(number, entry, arrays)
        return settings, [_recording(number, entry, arrays) for number, entry in enumerate(listed)]
    except (KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"it is not a plan that fastguide wrote ({error!r})") from error
