"""A plan's answer for one course: the steps that run the model, and the weights of every step's answer."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastguide.plans.course import Array, Course, Mask
from fastguide.plans.expectation import Expectation, expect
from fastguide.plans.fit import fit
from fastguide.plans.recording import Recording
from fastguide.plans.search import choose_steps

# The real error over the fitted one, for the same misses, as measured on the small backbones of the benchmark.
REAL_ERROR = 0.7
# Below so many steps that factor grows as they shrink: a skipped step then moves the state further than any probe did.
FEW_STEPS = 12
KEPT_ROUTES = 32


class Route(NamedTuple):
    """The steps from `first` on, which start with no history. The arrays are those of `Fit`."""

    first: int
    runs: Mask
    weights: Array
    forecasts: Array
    misses: Array
    drifts: Array
    variances: Array

    @property
    def error(self) -> float:
        return math.sqrt(self.variances.sum())


class Router:
    """Finds routes for one course from some recordings, and keeps the latest."""

    def __init__(self, recordings: Sequence[Recording], course: Course) -> None:
        self.course, self.expected, self.basis = course, expect(recordings, course), recordings[0].basis
        gram = self.expected.measured if course.churn else self.expected.gram.sum(0)
        self.sizes = np.sqrt(np.diagonal(gram)[::2].clip(min=1e-60))  # of the stock states
        # The weights of state and output in what shows how large a call's result will be. A noisy state does not.
        self.gauges = course.pictures if course.churn else np.tile([1.0, 0.0], (len(course.times), 1))
        pairs = np.arange(2 * len(course.times)).reshape(-1, 2)
        squares = np.einsum("ki,kij,kj->k", self.gauges, gram[pairs[..., None], pairs[:, None]], self.gauges)
        self.gauge_sizes = np.sqrt(squares.clip(min=1e-60))
        # Forecasts miss by more on other pictures than on those that they were fitted to. Added noise is new in all.
        self.unseen = 1 + (0.25 if course.churn else 1) / math.sqrt(sum(recording.samples for recording in recordings))
        self.route = functools.lru_cache(KEPT_ROUTES)(self._route)

    def _within(self, expected: Expectation, first: int, forced: Mask, budget: float) -> Route:
        passes = self.course.passes[first:]
        runs = choose_steps(expected, passes, forced, budget + 1e-9) if budget < passes.sum() else np.ones_like(forced)
        weights, _, forecasts, misses, drifts, variances = (part[0] for part in fit(expected, runs[None], checked=True))
        real = self.unseen * REAL_ERROR * max(FEW_STEPS / len(self.course.times), 1)
        return Route(first, runs, weights, forecasts, self.unseen * misses, real * drifts, real**2 * variances)

    def _route(self, first: int, budget: float, limit: float, bend: float) -> Route:
        """The best for `budget` passes a sample, or for the fewest more that keep its error within `limit`.

        `bend` is as in `Expectation.doubted`. Under a finite limit, every step outside the recordings runs.
        """
        expected, passes = self.expected.since(first), self.course.passes[first:]
        expected = expected.doubted(bend) if bend else expected
        forced = ~expected.covered & (limit < math.inf)
        forced[0] = True
        outside = float(passes @ forced)
        if outside > passes[0]:  # they may take a quarter of the budget before the call slows down
            budget = max(budget, outside + 0.75 * budget * (1 - outside / float(passes.sum())))
        route = self._within(expected, first, forced, budget)
        if route.error <= limit:
            return route
        budgets = np.append(np.arange(float(passes @ route.runs), passes.sum(), passes.max())[1:], passes.sum())
        low, high, route = 0, len(budgets) - 1, self._within(expected, first, forced, math.inf)
        while low < high:
            middle = low + (high - low) // 3  # few more steps are usually enough
            if (tried := self._within(expected, first, forced, budgets[middle])).error <= limit:
                high, route = middle, tried
            else:
                low = middle + 1
        return route
