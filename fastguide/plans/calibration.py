"""What calibration has observed. It only grows, it is bounded, and threads may share it."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from fastguide.plans.course import Course, Mask
from fastguide.plans.recording import Recording
from fastguide.plans.route import Router

MAX_RECORDINGS, MAX_BYTES = 64, 128 << 20
KEPT_ROUTERS = 16
# A recording stands in for a call of its own if it has this share of the call's steps, or so many of them.
COARSEST, ENOUGH_STEPS = 0.5, 16
# Or if its guidance scale, and the noise that its sampler adds, are within these factors of the call's.
STRONGER, NOISIER = 4.0, 1.35
OUTSIDE = 0.15  # the share of a call's steps that may lie outside it
_lock = threading.Lock()


def _alike(own: Course, course: Course) -> bool:
    churns = sorted((own.churn, course.churn))
    same = (own.output, own.learned, own.channels) == (course.output, course.learned, course.channels)
    return same and churns[1] <= NOISIER * churns[0]


def _stands_in(recording: Recording, course: Course) -> bool:
    own, steps = recording.course, len(course.times)
    within = ((own.times >= course.times.min()) & (own.times <= course.times.max())).sum() + 1
    fine = within >= min(COARSEST * steps, ENOUGH_STEPS)
    strong = np.abs(course.weights).max() + 1 <= STRONGER * (np.abs(own.weights).max() + 1)
    return bool(fine and strong and (~recording.covers(course)).sum() <= max(OUTSIDE * steps, 1))


class Calibration:
    def __init__(self, recordings: Iterable[Recording] = (), backbone: dict[str, Any] | None = None) -> None:
        self.recordings, self.backbone = tuple(recordings), backbone
        self._routers: dict[Hashable, Router] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Calibration, (self.recordings, self.backbone)

    def snapshot(self) -> "Calibration":
        """One that later recordings do not reach. The two share their fits."""
        snapshot = Calibration(self.recordings, self.backbone)
        snapshot._routers = self._routers
        return snapshot

    def recording_of(self, course: Course) -> Recording | None:
        return next((recording for recording in self.recordings if recording.course.key == course.key), None)

    @property
    def is_full(self) -> bool:
        return len(self.recordings) >= MAX_RECORDINGS or sum(r.nbytes for r in self.recordings) >= MAX_BYTES

    def add(self, recording: Recording, backbone: dict[str, Any] | None, if_unknown: bool = False) -> bool:
        """Whether there was room. With `if_unknown` it changes nothing for any call that is `known` already."""
        with _lock:
            if if_unknown and self.known(recording.course):
                return True
            if earlier := self.recording_of(recording.course):
                self.recordings = tuple(r + recording if r is earlier else r for r in self.recordings)
            elif self.is_full:
                return False
            else:
                self.recordings += (recording,)
            self.backbone = self.backbone or backbone
        return True

    def known(self, course: Course, pooled: bool = False) -> tuple[Recording, ...]:
        """The recording of this very course, or else the earliest that stands in for one, which no later one changes.

        With `pooled` it is all that stand in, unless each has bands of its own.
        """
        if exact := self.recording_of(course):
            return (exact,)
        found = tuple(r for r in self.recordings if _alike(r.course, course) and _stands_in(r, course))
        return found if pooled and not course.churn else found[:1]

    def nearest(self, course: Course) -> tuple[Recording, ...]:
        """For a call that is not `known`: the recordings of its kind that cover the most of it."""
        covered: dict[Recording, Mask] = {r: r.covers(course) for r in self.recordings if _alike(r.course, course)}
        best = max(covered, key=lambda r: (covered[r].sum(), len(r.course.times)), default=None)
        return () if best is None else (best,)

    def router(self, recordings: tuple[Recording, ...], course: Course) -> Router:
        key = recordings, course.key, course.passes.tobytes(), course.rounding
        if (router := self._routers.get(key)) is None:
            router = Router(recordings, course)
            with _lock:
                if len(self._routers) >= KEPT_ROUTERS:
                    del self._routers[next(iter(self._routers))]
                self._routers[key] = router
        return router
