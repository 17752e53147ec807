"""Finding a pipeline's models, and recognising the backbone that a schedule or a plan was made for."""

import json
from typing import Any

from fastguide.schedules import Schedule

# A pipeline's denoisers are those that it has of the first group of which it has any.
DENOISERS = (
    ("transformer", "transformer_2", "unconditional_transformer", "unet"),
    ("prior", "decoder"),
    ("dit", "denoiser", "model"),
)
CONTROLS = ("controlnet", "brushnet")
# Settings that can differ between copies of one architecture.
INCIDENTAL = ("sample_size", "quantization_config")


def denoiser_names(pipe: Any) -> list[str]:
    parts = getattr(pipe, "__dict__", {})
    groups = ([name for name in group if callable(parts.get(name))] for group in DENOISERS)
    return next((names for names in groups if names), [])


def denoisers(pipe: Any) -> list[Any]:
    """Wan 2.2 has two."""
    return [pipe.__dict__[name] for name in denoiser_names(pipe)]


def control_names(pipe: Any) -> list[str]:
    """The models that run before the denoiser at each step, and feed it."""
    return [name for name, part in pipe.__dict__.items() if name.startswith(CONTROLS) and callable(part)]


def guider_names(pipe: Any) -> list[str]:
    """Wan 2.2's modular pipeline has two."""
    return [name for name, part in pipe.__dict__.items() if "guider" in name and part is not None]


def replaced_names(pipe: Any) -> tuple[str, ...]:
    """The parts for which a call may see stand-ins."""
    return *denoiser_names(pipe), *control_names(pipe), *guider_names(pipe), "scheduler"


def describe(denoiser: Any) -> dict[str, Any]:
    model = getattr(denoiser, "_orig_mod", denoiser)  # what torch.compile wrapped
    config = {
        name: value for name, value in getattr(model, "config", {}).items() if name[0] != "_" and name not in INCIDENTAL
    }
    return {"class": type(model).__name__, "config": json.loads(json.dumps(config, default=str))}


def check_backbone(schedule: Schedule | None, pipe: Any) -> None:
    if schedule is not None:
        check_architecture(schedule.provenance.backbone, pipe, "the schedule was trained")


def check_architecture(trained: dict[str, Any] | None, pipe: Any, subject: str) -> None:
    if trained is None:
        return
    found = describe(denoisers(pipe)[0])
    # A setting that only one side has was added or dropped by a release of diffusers.
    ours, theirs = ({"class": side.get("class")} | side.get("config", {}) for side in (trained, found))
    if differences := [
        f"{key} is {theirs[key]}, not {value}" for key, value in ours.items() if theirs.get(key, value) != value
    ]:
        raise ValueError(f"{subject} for another backbone: this one's {'; '.join(differences[:3])}")
