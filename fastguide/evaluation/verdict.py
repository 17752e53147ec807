"""Whether a learned schedule is better than hand-set ones, from judges' scores of the same prompts and noise."""

import enum
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastguide.evaluation.estimates import FEATURE_GROUPS, Estimate, Sums, frechet_estimate, mean_estimate
from fastguide.evaluation.frontier import lead
from fastguide.schedules.fixed import Interval, IntervalDial

LEARNED = "learned"  # the name of the schedule as it loads, at its default strength

LEGEND = """
* The best hand-set schedule: the closest to your images among those that follow the prompts about as well.
"Ahead by" is how much worse a learned schedule could get, in both scores at once, before a hand-set one matches it.
It is a share of the spread among the hand-set rows. The judges had no part in training, and +- is a 95% interval.
"""


class Outcome(enum.Enum):
    BETTER = "is BETTER than"
    UNCLEAR = "shows NO CLEAR DIFFERENCE from"
    WORSE = "is WORSE than"


class Point(NamedTuple):
    alignment: Estimate
    distance: Estimate
    passes: float  # of the model, for one picture

    @classmethod
    def of(cls, scores: Tensor, features: Tensor, real: Tensor, passes: float) -> Self:
        """From samples' [N] alignments and [N, D] features. All estimates leave out the same groups, so they pair."""
        groups, sums = min(FEATURE_GROUPS, len(scores)), [Sums() for _ in range(3)]
        for each, values in zip(sums, (scores, features, real), strict=True):
            each.add(values, [number % groups for number in range(len(values))])
        return cls(mean_estimate(sums[0]), frechet_estimate(*sums[1:]), passes)

    def replicates(self) -> list[tuple[float, float]]:
        """(alignment, distance) of all samples, and then without each group. Rounding may go below 0."""
        alignments, distances = ([each.value, *each.left_out.tolist()] for each in (self.alignment, self.distance))
        return [(alignment, max(distance, 1e-9)) for alignment, distance in zip(alignments, distances, strict=True)]


def name_of(rival: Interval) -> str:
    whole = (rival.start, rival.stop) == (0, 1)
    return (
        f"constant {rival.omega:g}" if whole else f"interval {rival.omega:g} on [{rival.start:.2g}, {rival.stop:.2g}]"
    )


@dataclass(frozen=True)
class Verdict:
    learned: dict[str, Point]  # by name, with LEARNED among them
    rivals: dict[Interval, Point]  # by rising weight, from no guidance
    samples: int

    def curves(self) -> list[list[Interval]]:
        """The rivals that share an interval. Each curve starts unguided."""
        unguided, *guided = self.rivals
        places = dict.fromkeys((rival.start, rival.stop) for rival in guided)
        return [[unguided, *(rival for rival in guided if (rival.start, rival.stop) == place)] for place in places]

    def lead(self, name: str = LEARNED) -> Estimate:
        """Over the rivals, as `frontier.lead` counts it."""
        curves = [[self.rivals[rival].replicates() for rival in curve] for curve in self.curves()]
        values = [
            lead([[point[index] for point in curve] for curve in curves], *own)
            for index, own in enumerate(self.learned[name].replicates())
        ]
        return Estimate(values[0], torch.tensor(values[1:], dtype=torch.float64))

    def outcome(self) -> Outcome:
        ahead, own = self.lead(), self.learned[LEARNED].alignment
        if ahead.value > ahead.margin():
            return Outcome.BETTER
        gains = [own.minus(rival.alignment) for rival in self.rivals.values()]
        out_of_reach = all(gain.value > gain.margin() for gain in gains)  # then its distance buys what no rival offers
        return Outcome.WORSE if ahead.value < -ahead.margin() and not out_of_reach else Outcome.UNCLEAR

    def best_rival(self) -> Interval:
        """The rival closest to the data among those as aligned as the learned one.

        A learned schedule that failed to guide sets no standard: the rival must make half of the gain on offer.
        """
        alignments = {rival: point.alignment.value for rival, point in self.rivals.items()}
        unguided, highest = next(iter(alignments.values())), max(alignments.values())
        level = min(max(self.learned[LEARNED].alignment.value, (unguided + highest) / 2), highest)
        enough = (rival for rival, alignment in alignments.items() if alignment >= level)
        return min(enough, key=lambda rival: self.rivals[rival].distance.value)

    def best_hand_set(self) -> IntervalDial:
        """The `best_rival`, with its curve as the strength."""
        best = self.best_rival()
        strongest = next(curve for curve in self.curves() if best in curve)[-1]
        return IntervalDial(best.omega, best.start, best.stop, middle=best.omega, strongest=strongest.omega)

    def points(self) -> dict[str, Point]:
        return {name_of(rival): point for rival, point in self.rivals.items()} | self.learned

    def summary(self) -> str:
        def cell(estimate: Estimate, spec: str = ".3f") -> str:
            return f"{estimate.value:{spec}} +- {estimate.margin():{spec.lstrip('+')}}"

        rows = [
            (f"on {self.samples} held-out prompts", "alignment", "distance", "passes", "ahead by"),
            ("", "higher is better", "lower is better", "a picture", ""),
        ]
        for name, point in self.points().items():
            ahead = cell(self.lead(name), "+.1%") if name in self.learned else ""
            mark = " *" * (name == name_of(self.best_rival()))
            rows.append((name + mark, cell(point.alignment), cell(point.distance), f"{point.passes:.1f}", ahead))
        table = "\n".join("{:<34}{:>18}{:>20}{:>11}{:>19}".format(*row).rstrip() for row in rows)
        return f"{table}\n{LEGEND}\nThe learned schedule {self.outcome().value} the best hand-set one."
