"""`fg.guide_sampler` on all of k-diffusion's samplers."""

import functools
import math

import pytest
import torch

import fastguide as fg
from tests.plans.flows import CLASSES, mixture, problem
from tests.reference import random_dial

DETERMINISTIC = ["euler", "heun", "dpm_2", "lms", "dpmpp_2m", "dpm_fast"]
NOISY = ["euler_ancestral", "dpm_2_ancestral", "dpmpp_2s_ancestral", "dpmpp_sde", "dpmpp_2m_sde", "dpmpp_3m_sde"]
ALL = [*DETERMINISTIC, *NOISY, "dpm_adaptive"]
INTERVAL = fg.Interval(2.0, 0.2, 0.7)


def denoiser(cond, calls=None):
    def model(x, sigma):
        s = 1 / (1 + sigma)
        if calls is not None:
            calls.append(len(x))
        return s[:, None] * x + (1 - s[:, None]) * mixture(s[:, None] * x, s, cond)

    return model


def sampler_named(k_sampling, name):
    sampler = functools.partial(getattr(k_sampling, f"sample_{name}"), disable=True)
    if name not in ("dpm_fast", "dpm_adaptive"):
        return sampler
    return lambda model, x, sigmas: sampler(model, x, sigmas[-2], sigmas[0], *[len(sigmas) - 1] * (name == "dpm_fast"))


def run(k_sampling, sample, seed=1, steps=24, omega=None, calls=None, **options):
    """With `omega` the model is guided by hand, for a stock sampler."""
    (noise, cond), sigmas = problem(16, seed), k_sampling.get_sigmas_karras(steps, 0.05, 10.0)
    model, uncond = denoiser(cond, calls), denoiser(0 * cond, calls)
    torch.manual_seed(seed)
    if omega is None:
        return sample(model, noise * sigmas[0], sigmas, uncond=uncond, **options)

    def guided(x, sigma):
        return model(x, sigma) + omega.weight(1 / (1 + float(sigma[0]))) * (model(x, sigma) - uncond(x, sigma))

    return sample(guided, noise * sigmas[0], sigmas, **options)


def distance(a, b):
    return float((a - b).norm() / b.norm())


def test_no_sampler_is_left_out(k_sampling):
    assert {name.removeprefix("sample_") for name in dir(k_sampling) if name.startswith("sample_")} == set(ALL)


@pytest.mark.parametrize("name", ALL)
def test_a_schedule_equals_guidance_by_hand_and_skips_passes(k_sampling, name):
    sampler, calls = sampler_named(k_sampling, name), []
    sample = fg.guide_sampler(sampler, omega=INTERVAL, record=True)
    result, report = run(k_sampling, sample, steps=8, calls=calls), sample.report
    assert distance(result, run(k_sampling, sampler, steps=8, omega=INTERVAL)) < 1e-4
    assert sum(calls) == report.rows == 16 * sum(1 + bool(weights.any()) for weights in report.weights)
    assert report.rows < 32 * len(report.times)


@pytest.mark.parametrize("name", [*DETERMINISTIC, *NOISY])
def test_speed_learns_from_a_stock_call_and_then_beats_fewer_steps(k_sampling, name):
    sampler, omega, calls = sampler_named(k_sampling, name), fg.Constant(2.0), []
    stock = run(k_sampling, sampler, omega=omega, calls=calls)
    generator, passes = torch.get_rng_state(), sum(calls) * 2 / 3
    sample = fg.guide_sampler(sampler, omega=omega, speed=2, max_error=math.inf)
    assert distance(run(k_sampling, sample, 0), run(k_sampling, sampler, 0, omega=omega)) < 1e-4
    assert sample.report.rows <= 1.5 * passes
    error = distance(run(k_sampling, sample), stock)
    assert torch.equal(torch.get_rng_state(), generator)
    assert sample.report.rows <= passes / 2
    assert error < distance(run(k_sampling, sampler, steps=12, omega=omega), stock) / (1 if name in NOISY else 10)
    assert error / 4 < sample.report.error < 4 * error


def test_an_adaptive_sampler_runs_as_stock_with_one_warning(k_sampling):
    sampler = sampler_named(k_sampling, "dpm_adaptive")
    sample, stock = fg.guide_sampler(sampler, omega=INTERVAL, speed=2), run(k_sampling, sampler, omega=INTERVAL)
    with pytest.warns(UserWarning, match="runs as stock") as said:
        assert all(distance(run(k_sampling, sample), stock) < 1e-4 for _ in range(2))
    assert sum("fastguide" in str(each.message) for each in said) == 1


def test_options_reach_the_sampler_only_in_the_real_run(k_sampling):
    sample, steps, draws = fg.guide_sampler(k_sampling.sample_euler_ancestral, speed=2), [], []
    options = {"callback": lambda state: steps.append(state["i"]), "disable": True, "eta": 0.5}
    for _ in range(2):
        run(k_sampling, sample, noise_sampler=lambda *_: draws.append(1) or torch.randn(16, 48), **options)
    assert (steps, len(draws), sample.report.rows) == ([*range(24)] * 2, 46, 16 * 12)


def test_a_learned_schedule_gives_the_steppers_trajectory(k_sampling):
    (noise, cond), sigmas = problem(16, 1), k_sampling.get_sigmas_karras(24, 0.05, 10.0)
    omega, x = random_dial(CLASSES).cpu().bind(cond), noise * sigmas[0]
    for step in fg.Stepper(omega=omega, sigmas=sigmas, prediction="denoised"):
        x = step(x, *(denoiser(c)(x, torch.full((16,), step.sigma)) for c in (cond, 0 * cond)))
    assert distance(run(k_sampling, fg.guide_sampler(sampler_named(k_sampling, "euler"), omega=omega)), x) < 1e-4


def test_misuse_is_named(k_sampling):
    x, sigmas = torch.ones(1, 48), torch.tensor([2.0, 1.0, 0.0])
    with pytest.raises(ValueError, match="pass uncond="):
        fg.guide_sampler(k_sampling.sample_euler, omega=1.0)(lambda x, sigma: x, x, sigmas, disable=True)
    with pytest.raises(TypeError, match="must be a function"):
        fg.guide_sampler("euler")
    with pytest.raises(ValueError, match="rule needs omega"):
        fg.guide_sampler(k_sampling.sample_euler, rule=fg.ZeroStar())


@pytest.mark.parametrize("name", ["dpm_2", "dpmpp_2s_ancestral"])
def test_a_learned_schedule_weighs_a_call_between_two_sigmas_alike_with_and_without_speed(k_sampling, name):
    sampler, omega = sampler_named(k_sampling, name), random_dial(CLASSES).cpu().bind(problem(16, 1)[1])
    alone, learning = (fg.guide_sampler(sampler, omega=omega, speed=speed) for speed in (None, 2))
    assert torch.equal(run(k_sampling, learning, steps=8), run(k_sampling, alone, steps=8))


def test_a_sampler_that_takes_other_steps_than_it_rehearsed_is_not_recorded(k_sampling):
    def sampler(model, x, sigmas):
        return k_sampling.sample_euler(model, x, sigmas[::2] if len(x) == 16 else sigmas, disable=True)

    sample = fg.guide_sampler(sampler, omega=INTERVAL, speed=2)
    with pytest.warns(UserWarning, match="chooses its steps"):
        assert distance(run(k_sampling, sample), run(k_sampling, sampler, omega=INTERVAL)) < 1e-4
    assert not sample.report.plan.recordings
