"""What all schedules share: a folder of JSON and safetensors, and a record of what they were made for."""

import json
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar, Self

import safetensors.torch
from torch import Tensor

from fastguide.runtime import hub
from fastguide.runtime.files import StrPath, replacing
from fastguide.runtime.settings_file import read_settings

FORMAT_VERSION = 1
SETTINGS_FILE = "schedule.json"
WEIGHTS_FILE = "schedule.safetensors"
CARD = """\
---
library_name: fastguide
tags: [classifier-free-guidance, guidance-schedule]
---

# A guidance schedule

It sets the weight of classifier-free guidance at each step of a diffusers pipeline, through the library fastguide.

```python
import fastguide as fg

with fg.guide(pipe, omega=fg.load_schedule("{source}")):
    image = pipe("a red fox in snow").images[0]
```

## What it is, and what it was trained with

```json
%s
```
"""


@dataclass(frozen=True)
class Provenance:
    """What a schedule was trained on. `backbone` holds a model's class and architecture settings."""

    backbone: dict[str, Any] | None = None
    latent_shape: list[int] | None = None
    negative_prompt: str | None = None
    training: dict[str, Any] = field(default_factory=dict)


def checked_strength(k: float) -> float:
    if not 0 <= k <= 1:
        raise ValueError(f"the strength must lie in [0, 1], got {k}")
    return float(k)


class Schedule:
    """A subclass is saved and loaded under the `kind` that it declares."""

    kinds: ClassVar[dict[str, type["Schedule"]]] = {}
    kind: ClassVar[str]
    provenance: Provenance = Provenance()

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind, Schedule.kinds[kind] = kind, cls

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        backbone, training = self.provenance.backbone or {}, self.provenance.training
        facts = [f"{type(self).__name__}({arguments})"]
        if "objective" in training:
            facts.append(f"trained with the {training['objective']} objective for {training.get('steps')} steps")
        if "class" in backbone:
            facts.append(f"for {backbone['class']}")
        if self.provenance.negative_prompt is not None:
            facts.append(f"against the negative prompt {self.provenance.negative_prompt!r}")
        return f"<{', '.join(facts)}>"

    def arguments(self) -> dict[str, Any]:
        """What the constructor needs to build this schedule again."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        return {}

    @classmethod
    def restore(cls, arguments: dict[str, Any], folder: Path, provenance: Provenance) -> Self:
        return cls(**arguments)

    def at_strength(self, k: float) -> Self:
        raise ValueError(f'{type(self).__name__} has no strength: train a schedule with objective="rollout"')

    def save(self, folder: StrPath) -> None:
        """Writes the schedule into `folder`. Neither file replaces an older one until both are written."""
        settings = {"format_version": FORMAT_VERSION, "kind": self.kind, "arguments": self.arguments()}
        with replacing(Path(folder, SETTINGS_FILE)) as settings_path:
            settings_path.write_text(json.dumps(settings | asdict(self.provenance), indent=2) + "\n", "utf-8")
            if tensors := self.tensors():
                with replacing(Path(folder, WEIGHTS_FILE)) as weights_path:
                    weights_path.write_bytes(safetensors.torch.save(tensors))

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Uploads the schedule with a model card, and returns the name that `load_schedule` takes for it.

        A new repository is private unless you say otherwise, and an existing one keeps its own card. The paths of your
        reward and CLIP files are cut to their names. Example: `schedule.push_to_hub("me/flux-guidance")`.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            settings = json.loads((path := Path(folder, SETTINGS_FILE)).read_bytes())
            for name, value in settings["training"].items():
                if isinstance(value, str):  # a Windows path reads both kinds of slash
                    settings["training"][name] = PureWindowsPath(value).name
            path.write_text(text := json.dumps(settings, indent=2), "utf-8")
            return hub.push(Path(folder), repo_id, CARD % text, private, token)


def load_schedule(folder_or_hub_id: StrPath) -> Schedule:
    """Loads what `Schedule.save` wrote, onto the CPU. The files hold only data: loading runs no code from them.

    A name is a folder on this machine, unless it starts with hf://, as in `fg.load_schedule("hf://owner/name")`.
    """
    folder = hub.locate(folder_or_hub_id, [SETTINGS_FILE, WEIGHTS_FILE])
    if not (path := folder / SETTINGS_FILE).is_file():
        raise FileNotFoundError(f"{folder_or_hub_id} is not a schedule's folder: it has no {SETTINGS_FILE}")
    try:
        settings = read_settings(path, FORMAT_VERSION)
        del settings["format_version"]
        if (kind := settings.pop("kind", None)) not in Schedule.kinds:
            raise ValueError(f"its kind is {kind!r}, not one of {', '.join(Schedule.kinds)}")
        return Schedule.kinds[kind].restore(settings.pop("arguments", {}), folder, Provenance(**settings))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot load the schedule in {path}: {error}") from error
