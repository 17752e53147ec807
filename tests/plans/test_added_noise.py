"""Plans under a sampler that adds noise, on Gaussian pictures, whose best denoiser is a filter in closed form."""

import math

import numpy as np
import pytest
import scipy.fft
import torch

import fastguide as fg
from fastguide.plans.expectation import expect
from fastguide.plans.route import Router

SIDE, STEPS = 32, 28
SIGMAS = torch.cat([torch.linspace(80 ** (1 / 7), 0.02 ** (1 / 7), STEPS) ** 7, torch.zeros(1)])
POWER = 0.01 / (np.hypot(*np.ogrid[:SIDE, :SIDE]) / SIDE + 0.03) ** 2.5


def denoiser(x, sigma):
    coefficients = scipy.fft.dctn(x.numpy(), axes=(2, 3), norm="ortho") * POWER / (POWER + float(sigma[0]) ** 2)
    return torch.from_numpy(scipy.fft.idctn(coefficients, axes=(2, 3), norm="ortho")).float()


def ancestral(model, x, sigmas):
    for sigma, following in zip(sigmas[:-1].tolist(), sigmas[1:].tolist(), strict=True):
        x = x.lerp(model(x, torch.full((len(x),), sigma)), 1 - (following / sigma) ** 2)
        x = x + following * math.sqrt(1 - (following / sigma) ** 2) * torch.randn_like(x)
    return x


def run(sample, seed, count, model=denoiser):
    torch.manual_seed(seed)
    return sample(model, SIGMAS[0] * torch.randn(count, 3, SIDE, SIDE), SIGMAS)


def held(steps):
    """Repeats the latest denoised picture at all other steps."""
    seen = []

    def model(x, sigma):
        seen.append(denoiser(x, sigma) if len(seen) in steps else seen[-1])
        return seen[-1]

    return model


def test_one_picture_gives_a_plan_far_closer_than_holding_the_denoised_picture():
    sample, stock = fg.guide_sampler(ancestral, speed=3, max_error=math.inf), run(ancestral, 1, 4)
    run(sample, 0, 1)
    error = (run(sample, 1, 4) - stock).norm()
    assert sample.report.rows == 4 * 9
    assert 2 * error < (run(ancestral, 1, 4, held(range(0, 27, 3))) - stock).norm()


def test_the_result_is_expected_at_its_own_size_though_early_pictures_are_wild():
    """A noise prediction's small error is a large one in the first pictures, and is gone by the last."""

    def model(x, sigma):
        return denoiser(x, sigma) + 0.03 * x.roll(5, 2).sin() * sigma[0]

    result = run(sample := fg.guide_sampler(ancestral, speed=3), 0, 1, model)
    (recording,) = sample.report.plan.calibration.recordings
    assert Router([recording], recording.course).sizes[-1] == pytest.approx(
        float(result.square().mean().sqrt()), rel=0.25
    )


def test_the_responses_of_one_picture_stay_within_what_a_filter_can_do():
    """Its gains lie from 0 to 1 at every step, though those of the noise that it predicts span four decades."""
    run(sample := fg.guide_sampler(ancestral, speed=3), 0, 1)
    (recording,) = sample.report.plan.calibration.recordings
    course, expected = recording.course, expect([recording], recording.course)
    (a, b), data = course.denoising, course.levels[0]
    gains = data * (a + b * expected.along / course.scales)
    assert gains[:, 1:].min() > -0.05
    assert gains[:, 1:].max() < 1.3
