"""One call under a plan: it answers every step, checks its own forecasts, and changes its route when they miss."""

import math

import numpy as np
from torch import Tensor

from fastguide.plans.course import Array
from fastguide.plans.history import BandedHistory, FusedHistory, Outputs
from fastguide.plans.route import Router
from fastguide.step.linear import VELOCITY, Prediction

# A route aims this far below `max_error`, since its error is an estimate. That of a call unlike the recorded ones is
# far less certain.
MARGIN, WARY_MARGIN = 1.5, 20.0
# A forecast that misses by so many times what was expected shows such a call, unless the error stays below `SLIGHT`.
SURPRISE, SLIGHT = 3.5, 0.01


def _on_ladder(value: float, rungs: int) -> float:
    """`value` to the nearest of so many rungs for each doubling, so that calls can share a route."""
    return 2 ** (round(rungs * math.log2(value)) / rungs) if 0 < value < math.inf else value


class Forecaster:
    """Sizes are root mean squares over a latent's elements. It waits for the device once at each step that runs."""

    def __init__(self, router: Router, budget: float, max_error: float, familiar: bool, backend: str) -> None:
        """`budget` is in passes a sample. A `familiar` call is one that the router's recordings stand in for."""
        self.router, self.budget, self.max_error = router, budget, max_error
        self.aim = max_error / (MARGIN if familiar else WARY_MARGIN)
        self.route = router.route(0, budget, self.aim * router.sizes[-1], 0.0)
        self.history = BandedHistory(router, backend) if router.course.churn else FusedHistory(backend)
        self.spent = 0.0  # passes a sample
        self.latest = 0  # the step that ran last
        self.variance = 0.0  # that the checks so far have found
        self.ratio = 1.0  # of real to expected squared misses, with the later checks weighing more
        self.growth = 1.0  # of this call's size over the recorded one
        self.bend = 0.0
        self.fixed = False  # whether the host can no longer take another route

    def runs(self, index: int) -> bool:
        return bool(self.route.runs[index - self.route.first])

    def following(self, index: int) -> int:
        """The next step that runs after this one, or the number of steps."""
        later = np.flatnonzero(self.route.runs[index + 1 - self.route.first :])
        return index + 1 + int(later[0]) if len(later) else len(self.router.course.times)

    @property
    def size(self) -> float:
        return self.router.sizes[-1] * self.growth

    @property
    def ahead(self) -> float:
        """The squared error that the rest of the route is expected to add."""
        return float(self.ratio * self.route.variances[max(self.latest + 1 - self.route.first, 0) :].sum())

    @property
    def allowance(self) -> float:
        """The error that it may add. Some is left even when all has been used up."""
        whole = (self.aim * self.size) ** 2
        return math.sqrt(max(whole - self.variance, whole / 9))

    @property
    def error(self) -> float:
        """The estimated distance of the result from the stock one, over its norm."""
        course, variance = self.router.course, self.variance + self.ahead
        rounding = course.rounding**2 * len(course.times) / 12  # of the states, which differs once the two runs do
        return math.sqrt(variance / self.size**2 + rounding)

    def answer(self, index: int, x: Tensor, fresh: Outputs | None, form: Prediction) -> Tensor:
        """What to hand the sampler at this step, as a prediction of this `form`."""
        return self._mix(index, index + 1, x, fresh, self.route.weights[:, index - self.route.first], form)

    def jump(self, index: int, x: Tensor, fresh: Outputs) -> Tensor:
        """For a plain Euler sampler: its state at the `following` step, with all the answers on the way in one pass."""
        to, route = self.following(index), self.route
        state = np.eye(1, route.weights.shape[-1])
        for step in range(index, to):
            answer = route.weights[:, step - route.first]
            state = state + self.router.course.solver[step + 1, step + 1] * np.hstack(
                [answer[:, :1] * state[:, :1], answer[:, 1:] + answer[:, :1] * state[:, 1:]]
            )
        return self._mix(index, to, x, fresh, state, VELOCITY)

    def _mix(self, index: int, to: int, x: Tensor, fresh: Outputs | None, weights: Array, form: Prediction) -> Tensor:
        forecast = self.route.forecasts[:, index - self.route.first]
        result, sums = self.history.mix(index, x, fresh, weights, forecast, form)
        if fresh is not None:
            gap, self.latest = index - self.latest, index
            self.spent += self.router.course.passes[index]
            if sums is not None:
                miss, size = np.sqrt(np.sum(sums.tolist(), 0) / x.numel())
                self._check(index, to, gap, miss, size)
        return result

    def _check(self, index: int, to: int, gap: int, miss: float, size: float) -> None:
        if not math.isfinite(miss + size):  # as the stock call's result would be
            self.variance = math.nan
            return
        place = index - self.route.first
        ratio = (miss / max(self.route.misses[place], 1e-6 * size, 1e-30)) ** 2
        self.variance += ratio * self.route.variances[place]
        self.ratio = math.sqrt(self.ratio * max(ratio, 1e-4))
        self.growth = max(size / self.router.gauge_sizes[index], 1e-6)
        if ratio > SURPRISE**2 and self.error > min(SLIGHT, self.max_error / WARY_MARGIN):
            self.aim = self.max_error / WARY_MARGIN
        elif self.ahead <= 1.5 * self.allowance**2:
            return
        if ratio > 1:
            self.bend = _on_ladder(math.hypot(self.bend, miss * math.sqrt(3 / (gap + 1) ** 3)), 1)
        self._start_over(to)

    def interrupt(self, index: int) -> None:
        """Takes note that the model's inputs have changed since the step before this one, so its history is void."""
        if index > self.route.first:
            uncorrected = self.ratio * self.route.drifts[index - self.route.first] ** 2
            self.variance = max(self.variance, uncorrected) if self._start_over(index) else self.variance

    def _start_over(self, index: int) -> bool:
        """Finds a route from this step on, without the history. False if no step, or no pass of the budget, is left."""
        passes, left = self.router.course.passes, self.budget - self.spent
        if self.fixed or index == len(passes) or (self.aim == math.inf and left < passes[index] - 1e-9):
            return False
        self.route, self.ratio = self.router.route(index, left, _on_ladder(self.allowance, 4), self.bend), 1.0
        self.history.clear()
        return True
