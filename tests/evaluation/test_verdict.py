"""A toy in which guidance moves Gaussian features away from the data, so that the right verdict is known."""

import math

import pytest
import torch

import fastguide as fg
from fastguide.evaluation.frontier import lead, least_distance
from fastguide.evaluation.verdict import LEARNED, Outcome, Point, Verdict

COUNT = 256
# Each rival's alignment and its shift from the data. The late interval aligns as well as the constants, for less.
RIVALS = {
    fg.Interval(0, 0, 1): (0.0, 0.0),
    fg.Interval(2, 0, 1): (1.0, 1.0),
    fg.Interval(6, 0, 1): (2.0, 2.0),
    fg.Interval(2, 0.4, 1): (1.0, 0.6),
    fg.Interval(6, 0.4, 1): (1.8, 1.2),
}


def verdict(alignment, shift, seed=0):
    generator = torch.Generator().manual_seed(seed)
    real, shared = (torch.randn(count, 5, generator=generator) for count in (1024, COUNT))

    def point(alignment, shift):
        values = shared + 0.2 * torch.randn(COUNT, 5, generator=generator)
        return Point.of(values[:, 0] + alignment, values[:, 1:] + shift, real[:, 1:], 24 - shift)

    return Verdict({LEARNED: point(alignment, shift)}, {rival: point(*at) for rival, at in RIVALS.items()}, COUNT)


@pytest.mark.parametrize(
    ("alignment", "shift", "outcome"),
    [
        (1.8, 0.6, Outcome.BETTER),
        (3.0, 1.0, Outcome.BETTER),
        (1.0, 0.6, Outcome.UNCLEAR),
        (3.0, 3.0, Outcome.UNCLEAR),  # further from the data, for an alignment that no rival has
        (1.0, 0.9, Outcome.WORSE),  # better than the constants, and worse than the interval
        (2.0, 4.0, Outcome.WORSE),
        (-1.0, 1.0, Outcome.WORSE),
    ],
)
def test_each_outcome(alignment, shift, outcome):
    found = verdict(alignment, shift)
    assert found.outcome() is outcome
    assert outcome.value in found.summary().splitlines()[-1]
    assert all(point.distance.value > 0 for point in found.points().values())


def test_a_copy_of_a_rival_is_seldom_called_different_and_its_interval_is_as_wide_as_its_spread():
    verdicts = [verdict(1.0, 0.6, seed) for seed in range(30)]
    assert sum(each.outcome() is not Outcome.UNCLEAR for each in verdicts) <= 4
    leads = torch.tensor([(each.lead().value, each.lead().margin()) for each in verdicts])
    assert 1.5 < leads[:, 1].mean() / leads[:, 0].std() < 3.5


@pytest.mark.parametrize(("alignment", "omega", "start"), [(-1, 2, 0.4), (1.5, 6, 0.4), (1.95, 6, 0)])
def test_the_best_hand_set_schedule_is_as_aligned_and_closest(alignment, omega, start):
    best = verdict(alignment, 5.0).best_hand_set()
    assert (best.omega, best.start, best.stop) == (omega, start, 1)
    (marked,) = (line for line in verdict(alignment, 5.0).summary().splitlines() if " * " in line)
    assert marked.startswith(f"interval {omega} on [0.4, 1] *" if start else f"constant {omega} *")
    assert float(marked.split()[-1]) == 24 - RIVALS[fg.Interval(omega, start, 1)][1]
    assert [best.at_strength(k).omega for k in (0, 0.25, 0.5, 1)] == [0, omega / 2, omega, 6]


def test_least_distance():
    rising, dipping = [(0, 1), (2, 100)], [(0, 8), (0.5, 4), (3, 1000)]
    assert least_distance([rising], 1) == pytest.approx(10)
    assert least_distance([dipping], 0) == 4  # more alignment than was asked for will do
    assert least_distance([rising, dipping], 3) == 1000
    assert math.isnan(least_distance([rising], 3))


@pytest.mark.parametrize(
    ("alignment", "distance", "expected"),
    [(1, 10, 0), (1.5, 10, 0.125), (1, 100, -0.25), (0, 0.01, 1), (9, 10, 0.25), (1, 1e6, -0.5)],
)
def test_the_lead_in_closed_form(alignment, distance, expected):
    """On log axes the curve is the diagonal of its range, and is level before it and upright behind it."""
    assert lead([[(0, 1), (2, 100)]], alignment, distance) == pytest.approx(expected, abs=1e-5)
