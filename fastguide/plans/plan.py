"""`fg.Plan` and `fg.load_plan`."""

import copy
import json
import math
import tempfile
from collections.abc import Hashable
from numbers import Real
from pathlib import Path
from typing import Any, Self

from fastguide.plans import storage
from fastguide.plans.calibration import Calibration
from fastguide.plans.recording import Recording
from fastguide.runtime import hub
from fastguide.runtime.files import StrPath

CARD = """\
---
library_name: fastguide
tags: [diffusion, acceleration]
---

# A plan

It gives a diffusers pipeline's usual picture for a fraction of the model's passes, through the library fastguide.

```python
import fastguide as fg

with fg.guide(pipe, plan=fg.load_plan("{source}").at_speed(3)):
    image = pipe("a red fox in snow").images[0]
```

## What it was calibrated on

```json
%s
```
"""


def checked_speed(speed: float) -> float:
    if isinstance(speed, bool) or not isinstance(speed, Real) or not 1 <= float(speed) < math.inf:
        raise ValueError(f"a plan's speed must be a finite number of at least 1, got {speed!r}")
    return float(speed)


class Plan:
    """Which steps run the model at all, learned from one ordinary call or more.

        plan = fg.Plan()
        with fg.guide(pipe, calibrate=plan):
            pipe(prompts)
        with fg.guide(pipe, plan=plan.at_speed(3)):
            pipe("a red fox in snow")

    `fg.sample` and `fg.Stepper` take `calibrate=` and `plan=` too. A plan's own speed is 2.
    """

    def __init__(self, calibration: Calibration | None = None) -> None:
        self.speed = 2.0
        self.calibration = calibration or Calibration()  # which the speeds of one plan share

    def __repr__(self) -> str:
        steps = sorted({len(recording.course.times) for recording in self.recordings})
        model = f", for {self.backbone.get('class')}" if self.backbone else ""
        content = f"{self.samples} samples of {', '.join(map(str, steps))} steps" if steps else "empty"
        return f"<Plan at speed {self.speed:g}, {content}{model}>"

    @property
    def recordings(self) -> list[Recording]:
        return list(self.calibration.recordings)

    @property
    def samples(self) -> int:
        """How many it has been calibrated on."""
        return sum(recording.samples for recording in self.recordings)

    @property
    def backbone(self) -> dict[str, Any] | None:
        """The class and architecture of the model, if it was calibrated in a pipeline."""
        return self.calibration.backbone

    def content(self) -> Hashable:
        """All that decides its pictures."""
        return self.speed, *((r.course.key, r.gram.tobytes(), r.responses.tobytes()) for r in self.recordings)

    def at_speed(self, speed: float) -> Self:
        """The same plan, for at most `1 / speed` of a stock call's model passes: `plan.at_speed(3)`."""
        faster = copy.copy(self)
        faster.speed = checked_speed(speed)
        return faster

    def merge(self, other: "Plan") -> None:
        """Adds what `other` has recorded, in another process for instance: `plan.merge(fg.load_plan(folder))`."""
        if None not in (self.backbone, other.backbone) and self.backbone != other.backbone:
            raise ValueError("the two plans were calibrated on different backbones")
        for recording in other.recordings:
            if not self.calibration.add(recording, other.backbone):
                raise ValueError(f"this plan is full, with {len(self.recordings)} kinds of call")

    def require_recordings(self) -> None:
        if not self.recordings:
            raise ValueError("this plan is empty: pass it as calibrate= to a few ordinary calls first")

    def save(self, folder: StrPath) -> None:
        """Writes the plan into `folder`, which may also hold a schedule: `plan.save("runs/plan")`."""
        self.require_recordings()
        storage.write(Path(folder), {"speed": self.speed, "backbone": self.backbone}, self.recordings)

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Uploads the plan with a model card, and returns the name that `load_plan` takes for it.

        A new repository is private unless you say otherwise. Example: `plan.push_to_hub("me/flux-plan")`.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            settings = json.loads(Path(folder, storage.SETTINGS_FILE).read_bytes())
            return hub.push(Path(folder), repo_id, CARD % json.dumps(settings, indent=2), private, token)


def load_plan(source: StrPath) -> Plan:
    """Loads what `Plan.save` wrote: `fg.load_plan("runs/plan")`, or `fg.load_plan("hf://owner/name")`.

    The files hold only data, so loading runs no code from them.
    """
    folder = hub.locate(source, storage.FILES)
    if not (folder / storage.SETTINGS_FILE).is_file():
        raise FileNotFoundError(f"{source} is not a plan's folder: it has no {storage.SETTINGS_FILE}")
    try:
        facts, recordings = storage.read(folder)
        if not isinstance(backbone := facts.get("backbone"), dict | None):
            raise ValueError("its backbone is not a description of a model")
        return Plan(Calibration(recordings, backbone)).at_speed(facts.get("speed", math.nan))
    except ValueError as error:
        raise ValueError(f"cannot load the plan in {folder}: {error}") from error
