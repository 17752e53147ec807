"""A plan's answer for one call: the steps that run the model, and the jump that follows each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastguide.plans.course import Course
from fastguide.plans.jumps import fit
from fastguide.plans.recording import Forecast, Recording, forecast
from fastguide.plans.search import choose_steps
from fastguide.step.linear import Mix

# A call unlike the recorded ones gets more steps if its expected error is over both of these: a share of the result's
# norm (about 26 dB), and a multiple of what the recorded calls would have at that speed.
POOR, WORSE = 0.1, 2.0
# Steps outside the recording all run. They may take this share of the budget before the call slows down.
SLACK = 0.25


class Jump(NamedTuple):
    to: int  # the next step that runs the model, or N
    mix: Mix


class Route(NamedTuple):
    jumps: dict[int, Jump]  # by step
    share: float  # of the stock call's model passes
    error: float  # expected, over the norm of the stock result


def _route(expected: Forecast, course: Course, speed: float) -> Route:
    forced, passes = ~expected.covered, course.passes
    outside = passes @ forced
    budget = max(passes.sum() / speed, outside + (1 - SLACK) * (passes.sum() - outside) / speed)
    forced[0] = True
    runs = choose_steps(expected, passes, forced, budget + 1e-9) if budget < passes.sum() else np.ones_like(forced)
    (weights,), (error,) = fit(expected, runs[None])
    nodes = [*np.flatnonzero(runs).tolist(), len(runs)]
    jumps = {
        nodes[i]: Jump(nodes[i + 1], Mix(state, fresh, tuple(earlier[:i])))
        for i, (state, fresh, *earlier) in enumerate(weights.tolist())
    }
    return Route(jumps, float(passes @ runs / passes.sum()), float(error))


def find_route(recordings: Sequence[Recording], course: Course, speed: float) -> Route:
    """`recordings` are those of the course's kind of output and learned schedule."""
    expected = forecast(recordings, course)
    route = _route(expected, course, speed)
    if route.error <= POOR or any(recording.course.key() == course.key() for recording in recordings):
        return route
    usual = max(recordings, key=lambda recording: recording.samples).course
    limit = max(POOR, WORSE * _route(forecast(recordings, usual), usual, speed).error)
    while not route.error <= limit and route.share < 1:
        speed /= 1.25
        route = _route(expected, course, speed)
    return route
