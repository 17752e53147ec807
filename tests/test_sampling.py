import pytest
import torch

import fastguide as fg
from fastguide.sampling.euler import time_grid
from tests.gaussians import Gaussians
from tests.reference import random_schedule

PROBLEM = Gaussians()
NOISE, COND = torch.randn(4, 2, 8, 8, generator=torch.Generator().manual_seed(0)), PROBLEM.classes


def run(omega, velocity=PROBLEM.velocity, cond=COND, **options):
    return fg.sample(velocity, NOISE, cond, **{"negative": PROBLEM.negative, "omega": omega, "steps": 10} | options)


def plain_loop(weights):
    x = NOISE.double()
    for i, omega in enumerate(weights):
        s = torch.full((4,), i / len(weights), dtype=torch.float64)
        cond, uncond = PROBLEM.velocity(x, s, COND.double()), PROBLEM.velocity(x, s, 0 * COND.double())
        x = x + (cond + omega.view(-1, 1, 1, 1) * (cond - uncond)) / len(weights)
    return x.float()


def test_the_right_weights_give_the_closed_form():
    torch.testing.assert_close(run(PROBLEM.answers, steps=400), PROBLEM.means + 0.5 * NOISE, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("omega", "rows"),
    [
        (2, 80),
        (0, 40),
        (fg.Interval(3, 0.2, 0.6), 60),
        (fg.ClampLinear(2, 0), 76),
        (torch.tensor([0.0, 1.0, 0.0, -0.5]), 60),
        (random_schedule(4).cpu(), 80),
    ],
)
def test_equals_a_plain_loop_and_skips_unguided_passes(omega, rows):
    seen = []

    def counted(x, s, cond):
        seen.append(len(x))
        return PROBLEM.velocity(x, s, cond)

    samples, weights = run(omega, counted, return_omega=True)
    torch.testing.assert_close(samples, plain_loop(weights))
    assert sum(seen) == rows


def test_dict_conditions():
    schedule = random_schedule(4).cpu()
    options = {"cond": {"label": COND}, "negative": {"label": PROBLEM.negative}}

    def velocity(x, s, cond):
        return PROBLEM.velocity(x, s, cond["label"])

    assert torch.equal(run(schedule, velocity, embed=lambda cond: cond["label"], **options), run(schedule))
    with pytest.raises(TypeError, match="pass embed="):
        run(schedule, velocity, **options)


def test_shift_is_that_of_diffusers():
    sigmas = [1 - s for s in time_grid(4, shift=3.0)]
    assert sigmas == pytest.approx([3 * v / (1 + 2 * v) for v in (1, 0.75, 0.5, 0.25, 0)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative": torch.zeros(1, 4)}, "without a batch dimension"),
        ({"cond": COND[:3]}, "4 samples"),
        ({"steps": 0}, "steps must be"),
        ({"steps": [0.0, 0.5, 0.4]}, "times that rise"),
        ({"velocity": lambda x, s, cond: x[:, :1]}, "velocity returned shape"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        run(1.0, **options)
