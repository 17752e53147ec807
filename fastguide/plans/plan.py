"""`fg.Plan` and `fg.load_plan`."""

import copy
import json
import math
import tempfile
import threading
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Self

from fastguide.plans import storage
from fastguide.plans.course import Course
from fastguide.plans.recording import Recording
from fastguide.plans.route import Route, find_route
from fastguide.runtime import hub
from fastguide.runtime.files import StrPath

MAX_RECORDINGS = 64
KEPT_ROUTES = 256
PROBED_SAMPLES = 16  # after so many of one course, calibration stops running samples a second time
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
_lock = threading.Lock()


@dataclass
class _Knowledge:
    """What the speeds of one plan share."""

    backbone: dict[str, Any] | None = None
    recordings: dict[Hashable, Recording] = field(default_factory=dict)
    routes: dict[Hashable, Route] = field(default_factory=dict)


class Plan:
    """Which steps run the model at all, learned from a few ordinary calls.

        plan = fg.Plan()
        with fg.guide(pipe, calibrate=plan):
            pipe(prompts)
        with fg.guide(pipe, plan=plan.at_speed(3)):
            pipe("a red fox in snow")

    `fg.sample` and `fg.Stepper` take `calibrate=` and `plan=` too. A plan's own speed is 2.
    """

    def __init__(self) -> None:
        self.speed = 2.0
        self._known = _Knowledge()

    def __repr__(self) -> str:
        steps = sorted({len(recording.course.times) for recording in self.recordings})
        model = f", for {self.backbone.get('class')}" if self.backbone else ""
        content = f"{self.samples} samples of {', '.join(map(str, steps))} steps" if steps else "empty"
        return f"<Plan at speed {self.speed:g}, {content}{model}>"

    @property
    def recordings(self) -> list[Recording]:
        return list(self._known.recordings.values())

    @property
    def samples(self) -> int:
        """How many it has been calibrated on."""
        return sum(recording.samples for recording in self.recordings)

    @property
    def backbone(self) -> dict[str, Any] | None:
        """The class and architecture of the model, if it was calibrated in a pipeline."""
        return self._known.backbone

    def content(self) -> Hashable:
        """All that decides its pictures."""
        return self.speed, *((r.course.key(), r.gram.tobytes(), r.responses.tobytes()) for r in self.recordings)

    def at_speed(self, speed: float) -> Self:
        """The same plan, for at most `1 / speed` of a stock call's model passes: `plan.at_speed(3)`."""
        if isinstance(speed, bool) or not isinstance(speed, Real) or not 1 <= float(speed) < math.inf:
            raise ValueError(f"a plan's speed must be a finite number of at least 1, got {speed!r}")
        faster = copy.copy(self)
        faster.speed = float(speed)
        return faster

    def merge(self, other: "Plan") -> None:
        """Adds what `other` has recorded, in another process for instance: `plan.merge(fg.load_plan(folder))`."""
        if None not in (self.backbone, other.backbone) and self.backbone != other.backbone:
            raise ValueError("the two plans were calibrated on different backbones")
        for recording in other.recordings:
            self.add(recording, other.backbone)

    def wants_probe(self, course: Course) -> bool:
        """Whether a call that is about to be recorded should also run with errors put in."""
        known = self._known.recordings.get(course.key())
        if known is None and len(self._known.recordings) >= MAX_RECORDINGS:
            raise ValueError(f"this plan already holds {MAX_RECORDINGS} different kinds of call, and needs no more")
        return len(course.times) > 2 and (known is None or known.probed < PROBED_SAMPLES)

    def add(self, recording: Recording, backbone: dict[str, Any] | None = None) -> None:
        known, key = self._known, recording.course.key()
        with _lock:
            known.recordings[key] = known.recordings[key] + recording if key in known.recordings else recording
            known.backbone, known.routes = known.backbone or backbone, {}

    def require_recordings(self) -> None:
        if not self._known.recordings:
            raise ValueError("this plan is empty: pass it as calibrate= to a few ordinary calls first")

    def route(self, course: Course) -> Route:
        """It is fitted the first time that a call has this course, and then kept."""
        routes, key = self._known.routes, (course.key(), course.passes.tobytes(), self.speed)
        if (route := routes.get(key)) is None:
            route = find_route(self._usable(course), course, self.speed)
            if route.share > 1 / self.speed + 1e-6:
                warnings.warn(
                    f"this call is too unlike those that the plan recorded, or too short, for a speed of {self.speed:g}"
                    f", so it runs {route.share:.0%} of its model passes. Calibrating on such a call may speed it up",
                    stacklevel=2,
                )
            if len(routes) >= KEPT_ROUTES:
                routes.clear()
            routes[key] = route
        return route

    def _usable(self, course: Course) -> list[Recording]:
        self.require_recordings()
        alike = [recording for recording in self.recordings if recording.course.output == course.output]
        if not alike:
            recorded = self.recordings[0].course.output
            raise ValueError(f"the plan is for another backbone: it predicts {recorded}, and this one {course.output}")
        if usable := [recording for recording in alike if recording.course.learned == course.learned]:
            return usable
        guidance = "this learned schedule, strength or guider" if course.learned else "a hand-set weight"
        raise ValueError(f"the plan has recorded no call with {guidance}: calibrate it on one")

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
        plan = Plan().at_speed(facts.get("speed", math.nan))
        if not isinstance(backbone := facts.get("backbone"), dict | None):
            raise ValueError("its backbone is not a description of a model")
    except ValueError as error:
        raise ValueError(f"cannot load the plan in {folder}: {error}") from error
    for recording in recordings:
        plan.add(recording, backbone)
    return plan


def check_plans(plan: object, calibrate: object) -> None:
    """For the `plan=` and `calibrate=` of a call."""
    for name, value in (("plan", plan), ("calibrate", calibrate)):
        if value is not None and not isinstance(value, Plan):
            raise TypeError(f"{name} must be an fg.Plan, as fg.load_plan(folder) gives, got {type(value).__name__}")
    if isinstance(plan, Plan):
        if calibrate is not None:
            raise TypeError("calibration needs ordinary calls: pass calibrate or plan, not both")
        plan.require_recordings()
