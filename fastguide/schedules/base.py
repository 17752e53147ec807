"""What all schedules share: a folder of JSON and safetensors, and a record of what they were made for."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
from torch import Tensor

from fastguide.runtime.files import StrPath, replacing

FORMAT_VERSION = 1
SETTINGS_FILE = "schedule.json"
WEIGHTS_FILE = "schedule.safetensors"
MAX_SETTINGS_BYTES = 1 << 20


@dataclass(frozen=True)
class Provenance:
    """What a schedule was trained on. `backbone` holds a model's class and architecture settings."""

    backbone: dict[str, Any] | None = None
    latent_shape: list[int] | None = None
    negative_prompt: str | None = None
    training: dict[str, Any] = field(default_factory=dict)


class Schedule:
    """A subclass is saved and loaded under the `kind` that it declares."""

    kinds: ClassVar[dict[str, type["Schedule"]]] = {}
    kind: ClassVar[str]
    provenance: Provenance = Provenance()

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind, Schedule.kinds[kind] = kind, cls

    def arguments(self) -> dict[str, Any]:
        """What the constructor needs to build this schedule again."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        return {}

    @classmethod
    def restore(cls, arguments: dict[str, Any], folder: Path, provenance: Provenance) -> Self:
        return cls(**arguments)

    def at_strength(self, k: float) -> Self:
        raise ValueError(f'{type(self).__name__} has no strength dial: train a schedule with objective="rollout"')

    def save(self, folder: StrPath) -> None:
        """Writes the schedule into `folder`. Neither file replaces an older one until both are written."""
        settings = {"format_version": FORMAT_VERSION, "kind": self.kind, "arguments": self.arguments()}
        with replacing(Path(folder, SETTINGS_FILE)) as settings_path:
            settings_path.write_text(json.dumps(settings | asdict(self.provenance), indent=2) + "\n", "utf-8")
            if tensors := self.tensors():
                with replacing(Path(folder, WEIGHTS_FILE)) as weights_path:
                    weights_path.write_bytes(safetensors.torch.save(tensors))


def _locate(source: StrPath) -> Path:
    folder = Path(source)
    if not folder.exists() and isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(source, allow_patterns=[SETTINGS_FILE, WEIGHTS_FILE]))
        except Exception as error:  # the Hub client's errors share no base class
            raise FileNotFoundError(f"{source} is neither a folder nor a Hub repository that could be read") from error
    if not (folder / SETTINGS_FILE).is_file():
        raise FileNotFoundError(f"{source} is not a schedule's folder: it has no {SETTINGS_FILE}")
    return folder


def load_schedule(folder_or_hub_id: StrPath) -> Schedule:
    """Loads what `Schedule.save` wrote, onto the CPU. The files hold only data: loading runs no code from them."""
    folder = _locate(folder_or_hub_id)
    path = folder / SETTINGS_FILE
    try:
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise ValueError(f"it is larger than {MAX_SETTINGS_BYTES} bytes")
        settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict) or not isinstance(settings.get("format_version"), int):
            raise ValueError("it has no format_version, so fastguide did not write it")
        if (version := settings.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(f"it has format {version}, newer than this release's {FORMAT_VERSION}: upgrade fastguide")
        if (kind := settings.pop("kind", None)) not in Schedule.kinds:
            raise ValueError(f"its kind is {kind!r}, not one of {', '.join(Schedule.kinds)}")
        return Schedule.kinds[kind].restore(settings.pop("arguments", {}), folder, Provenance(**settings))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"cannot load the schedule in {path}: {error}") from error
