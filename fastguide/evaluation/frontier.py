"""Comparing schedules at equal alignment, since any of them can trade distance for alignment."""

import itertools
import math
from collections.abc import Sequence

from scipy.optimize import bisect

Curve = Sequence[tuple[float, float]]  # (alignment, distance) as one kind of schedule's weight rises
LEAST_RATIO = 1.1  # for curves that hardly move


def least_distance(curves: Sequence[Curve], alignment: float) -> float:
    """The least distance with which any curve reaches `alignment`, or NaN. Between points it changes geometrically."""
    reached = [distance for curve in curves for aligned, distance in curve if aligned >= alignment]
    for low, high in (sorted(pair) for curve in curves for pair in itertools.pairwise(curve)):
        if low[0] < alignment < high[0]:
            share = (alignment - low[0]) / (high[0] - low[0])
            reached.append(low[1] ** (1 - share) * high[1] ** share)
    return min(reached, default=math.nan)


def lead(curves: Sequence[Curve], alignment: float, distance: float) -> float:
    """How much of both a point could give up before the curves match it. Negative if they are better already.

    It counts in shares of the curves' own range of alignment, and of log distance. The gap in distance alone has the
    same sign, but where alignment saturates the curves are nearly vertical, and that gap is mostly noise.
    """
    alignments, distances = zip(*itertools.chain(*curves), strict=True)
    width, ratio = max(alignments) - min(alignments), max(max(distances) / min(distances), LEAST_RATIO)
    alignment = min(alignment, max(alignments))  # what no curve offers cannot be priced

    def side(share: float) -> int:
        return 1 if least_distance(curves, alignment - share * width) <= distance * ratio**share else -1

    most = 1 + abs(math.log(distance / max(distances), ratio)) + abs(math.log(distance / min(distances), ratio))
    return float(bisect(side, -most, most, xtol=1e-6))
