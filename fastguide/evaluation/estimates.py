"""Streaming estimates with 95% confidence intervals, and paired differences between them.

Each estimate carries its jackknife: its value with each of a few groups of samples left out. A sample's group follows
from the number of its image. So copies of an image are left out together, and two schedules run on the same prompts and
seeds leave out the same samples, and subtract pair by pair.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

from fastguide.evaluation.frechet import frechet_distance

SCORE_GROUPS = 100
FEATURE_GROUPS = 10  # each holds a [D, D] matrix


class Estimate(NamedTuple):
    value: float
    left_out: Tensor

    def margin(self) -> float:
        """Half the width of the interval. NaN if there are too few samples for one."""
        groups = len(self.left_out)
        if groups < 2:
            return math.nan
        return float(stats.t.ppf(0.975, groups - 1) * (self.left_out.var(correction=0) * (groups - 1)).sqrt())

    def minus(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.left_out - other.left_out)


class Sums:
    """Running sums of [B] scores or [B, D] features for each group. Their size does not depend on the sample count."""

    def __init__(self) -> None:
        self.count = 0
        self.parts: list[Tensor] = []  # counts, sums, and for features the sums of outer products

    def add(self, values: Tensor, numbers: Sequence[int] | None = None) -> None:
        """`numbers` are those of the samples' images. By default each sample is the next image."""
        values = values.cpu().double()
        if not values.isfinite().all():
            raise FloatingPointError("a metric returned NaN or infinity")
        groups = SCORE_GROUPS if values.ndim == 1 else FEATURE_GROUPS
        if not self.parts:
            self.parts = [values.new_zeros(groups, *values.shape[1:] * order) for order in range(values.ndim + 1)]
        group = torch.tensor(range(self.count, self.count + len(values)) if numbers is None else numbers) % groups
        self.count += len(values)
        self.parts[0] += group.bincount(minlength=groups)
        self.parts[1].index_add_(0, group, values)
        for index in group.unique().tolist() if values.ndim == 2 else ():
            self.parts[2][index].addmm_(values[group == index].T, values[group == index])

    def groups(self) -> list[int]:
        """Those that hold a sample."""
        return self.parts[0].nonzero()[:, 0].tolist()

    def without(self, group: int | None) -> list[Tensor]:
        return [part.sum(0) - (0 if group is None else part[group]) for part in self.parts]

    def moments(self, group: int | None) -> tuple[Tensor, Tensor]:
        count, total, products = self.without(group)
        return total / count, (products - total.outer(total) / count) / (count - 1)


def mean_estimate(sums: Sums) -> Estimate:
    values = torch.stack([total / count for count, total in map(sums.without, [None, *sums.groups()])])
    return Estimate(float(values[0]), values[1:])


def frechet_estimate(ours: Sums, real: Sums) -> Estimate:
    if min(ours.count, real.count) < 3:
        raise ValueError("a Frechet distance needs at least 3 images on each side, and thousands to mean much")
    groups = [None, *sorted({*ours.groups(), *real.groups()})]
    if any(side.without(group)[0] < 2 for side in (ours, real) for group in groups):  # nearly all are one image
        groups = [None]
    values = torch.stack([frechet_distance(ours.moments(group), real.moments(group)) for group in groups])
    return Estimate(float(values[0]), values[1:])
