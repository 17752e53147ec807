"""Recognising the backbone that a schedule was trained for."""

import json
from typing import Any

from fastguide.schedules import BoundSchedule, Schedule

# Settings that can differ between copies of one architecture.
INCIDENTAL = ("sample_size", "quantization_config")


def denoisers(pipe: Any) -> list[Any]:
    """Wan 2.2 has two."""
    return [model for name in ("transformer", "transformer_2") if (model := getattr(pipe, name, None)) is not None]


def describe(denoiser: Any) -> dict[str, Any]:
    model = getattr(denoiser, "_orig_mod", denoiser)  # what torch.compile wrapped
    config = {name: value for name, value in model.config.items() if name[0] != "_" and name not in INCIDENTAL}
    return {"class": type(model).__name__, "config": json.loads(json.dumps(config, default=str))}


def schedule_of(omega: Any) -> Schedule | None:
    return omega.schedule if isinstance(omega, BoundSchedule) else omega if isinstance(omega, Schedule) else None


def check_backbone(omega: Any, pipe: Any) -> None:
    schedule = schedule_of(omega)
    if schedule is None or (trained := schedule.provenance.backbone) is None:
        return
    found = describe(denoisers(pipe)[0])
    # A setting that only one side has was added or dropped by a release of diffusers.
    ours, theirs = ({"class": side.get("class")} | side.get("config", {}) for side in (trained, found))
    if differences := [
        f"{key} is {theirs[key]}, not {value}" for key, value in ours.items() if theirs.get(key, value) != value
    ]:
        raise ValueError(f"the schedule was trained for another backbone: this one's {'; '.join(differences[:3])}")
