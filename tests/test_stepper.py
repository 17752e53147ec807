"""The Stepper against the samplers of k-diffusion and diffusers, and against closed forms."""

from dataclasses import dataclass

import pytest
import torch

import fastguide as fg
from fastguide.sampling.grid import time_grid
from tests.gaussians import Gaussians
from tests.reference import random_dial, random_schedule
from tests.rounding import assert_within_rounding

PROBLEM = Gaussians()
NOISE, COND = torch.randn(4, 2, 8, 8, generator=torch.Generator().manual_seed(0)), PROBLEM.classes
TIMES = [0.05, 0.2, 0.35, 0.6, 0.8, 1.0]
INTERVAL = fg.Interval(3.0, 0.15, 0.65)


def velocity(x, s, cond):
    return PROBLEM.velocity(x, x.new_full((len(x),), s), cond.to(x.dtype)).to(x.dtype)


def denoised(x, sigma, cond):
    """The same flow for x = data + sigma * noise."""
    s = 1 / (1 + sigma)
    return s * x + (1 - s) * velocity(s * x, s, cond)


def noise_prediction(x, sigma, cond):
    return (x - denoised(x, sigma, cond)) / sigma


def run(stepper, model, x, time="sigma"):
    for step in stepper:
        now = getattr(step, time)
        x = step(x, model(x, now, COND), model(x, now, 0 * COND) if step.guided else None)
    return x


def plainly_guided(model, x, sigma, s):
    cond, uncond = model(x, sigma, COND), model(x, sigma, 0 * COND)
    return uncond + (1 + INTERVAL.weight(s)) * (cond - uncond)


def k_model(x, sigma):
    return plainly_guided(denoised, x, float(sigma[0]), 1 / (1 + float(sigma[0])))


@pytest.mark.parametrize(("prediction", "model"), [("denoised", denoised), ("velocity", noise_prediction)])
def test_equals_the_euler_sampler_of_k_diffusion(k_sampling, prediction, model):
    sigmas = k_sampling.get_sigmas_karras(12, 0.03, 14.6)
    stepper, x = fg.Stepper(omega=INTERVAL, sigmas=sigmas, prediction=prediction), NOISE * sigmas[0]
    assert 0 < sum(step.guided for step in stepper) < len(stepper) == 12
    stock = (k_sampling.sample_euler(k_model, x.to(t), sigmas.to(t), disable=True) for t in (x.dtype, torch.double))
    assert_within_rounding(run(stepper, model, x), *stock)


def test_combine_serves_a_multistep_sampler_of_k_diffusion(k_sampling):
    sigmas = k_sampling.get_sigmas_karras(12, 0.03, 14.6)
    steps, x = iter(fg.Stepper(omega=INTERVAL, sigmas=sigmas, prediction="denoised")), NOISE * sigmas[0]

    def model(x, _):
        step = next(steps)
        return step.combine(x, denoised(x, step.sigma, COND), denoised(x, step.sigma, 0 * COND))

    runs = (model, torch.float), (k_model, torch.float), (k_model, torch.double)
    assert_within_rounding(*(k_sampling.sample_dpmpp_2m(m, x.to(t), sigmas.to(t), disable=True) for m, t in runs))


@pytest.mark.parametrize("flow", [True, False], ids=["flow", "noise prediction"])
def test_equals_the_euler_schedulers_of_diffusers(flow):
    d = pytest.importorskip("diffusers")
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0) if flow else d.EulerDiscreteScheduler()
    model = (lambda x, sigma, cond: -velocity(x, 1 - sigma, cond)) if flow else noise_prediction
    scheduler.set_timesteps(10)
    sigmas = scheduler.sigmas.tolist()
    stock, exact = NOISE * sigmas[0], NOISE.double() * sigmas[0]
    for timestep, sigma, sigma_next in zip(scheduler.timesteps, sigmas, sigmas[1:], strict=False):
        s = 1 - sigma if flow else 1 / (1 + sigma)
        stock = scheduler.step(plainly_guided(model, stock, sigma, s), timestep, stock).prev_sample
        exact = exact + (sigma_next - sigma) * plainly_guided(model, exact, sigma, s)
    assert_within_rounding(run(fg.Stepper(omega=INTERVAL, sigmas=sigmas), model, NOISE * sigmas[0]), stock, exact)


@pytest.mark.parametrize("make", [random_schedule, random_dial])
def test_a_learned_schedule_gives_one_trajectory_in_every_convention(make):
    """An Euler step in variance-exploding sigmas is the flow's own, on a state that is 1 / s times as large."""
    options = {"omega": make(4).cpu().bind(COND), "record": True}
    expected = run(paper := fg.Stepper(times=TIMES, **options), velocity, NOISE, "s")
    flow, exploding = [1 - s for s in TIMES], [1 / s - 1 for s in TIMES]
    for sigmas, prediction, model, x in [
        (flow, "velocity", lambda x, sigma, c: -velocity(x, 1 - sigma, c), NOISE),
        (flow, "denoised", lambda x, sigma, c: x + sigma * velocity(x, 1 - sigma, c), NOISE),
        (exploding, "velocity", noise_prediction, NOISE / TIMES[0]),
        (exploding, "denoised", denoised, NOISE / TIMES[0]),
    ]:
        stepper = fg.Stepper(sigmas=sigmas, prediction=prediction, **options)
        torch.testing.assert_close(run(stepper, model, x), expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(stepper.weights, paper.weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize("prediction", ["velocity", "denoised"])
@pytest.mark.parametrize("rule", [None, fg.Rescale(0.7), fg.ZeroStar(), fg.APG(0.3, 1.0)], ids=repr)
def test_a_step_is_an_euler_step_along_its_combination(rule, prediction):
    (step,) = fg.Stepper(omega=3.0, sigmas=[0.8, 0.5], rule=rule, prediction=prediction)
    x, cond, uncond = torch.randn(3, 4, 32)
    guided = step.combine(x, cond, uncond)
    slope = guided if prediction == "velocity" else (x - guided) / 0.8
    torch.testing.assert_close(step(x, cond, uncond), x - 0.3 * slope)


@pytest.mark.parametrize("prediction", ["velocity", "denoised"])
@pytest.mark.parametrize("sigmas", [[0.8, 0.5], [4.0, 3.7]])
def test_an_adjusted_step_moves_along_the_adjusted_prediction(sigmas, prediction):
    (step,) = fg.Stepper(omega=3.0, sigmas=sigmas, prediction=prediction)
    x, cond, uncond = torch.randn(3, 4, 32)
    adjusted = 0.5 * (4 * cond - 3 * uncond) + 0.1 * cond
    slope = adjusted if prediction == "velocity" else (x - adjusted) / sigmas[0]
    torch.testing.assert_close(step.adjusted(x, cond, uncond, lambda g, c: 0.5 * g + 0.1 * c), x - 0.3 * slope)


def test_a_schedule_of_the_users_own():
    @dataclass(frozen=True)
    class Falling(fg.FixedSchedule):
        def weight(self, s):
            return self.omega * max(0.0, 0.5 - s)

    for omega in (Falling(4.0), lambda s: 4 * max(0.0, 0.5 - s)):
        _, weights = fg.sample(
            PROBLEM.velocity, NOISE, COND, negative=0 * COND[0], omega=omega, steps=4, return_omega=True
        )
        assert weights[:, 0].tolist() == [2, 1, 0, 0]
        assert [step.guided for step in fg.Stepper(omega=omega, times=[0, 0.25, 0.5, 1])] == [True, True, False]


@pytest.mark.parametrize("omega", [2.0, random_schedule(4).cpu().bind(COND), random_dial(4).cpu().bind(COND)])
def test_steps_of_no_length_change_nothing(omega):
    padded = fg.Stepper(omega=omega, times=[0, 0.3, 0.3, 0.7, 1, 1])
    expected = run(fg.Stepper(omega=omega, times=[0, 0.3, 0.7, 1]), velocity, NOISE, "s")
    torch.testing.assert_close(run(padded, velocity, NOISE, "s"), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "exactly one of"),
        ({"times": TIMES, "sigmas": TIMES}, TypeError, "exactly one of"),
        ({"sigmas": [1.0]}, ValueError, "at least two"),
        ({"sigmas": [1.0, float("nan"), 0.0]}, ValueError, r"sigmas\[1\] is nan"),
        ({"times": [1000, 0]}, ValueError, r"lie in \[0, 1\]"),
        ({"times": TIMES, "prediction": "epsilon"}, ValueError, "prediction must be"),
        ({"times": TIMES, "omega": lambda s: None}, ValueError, "one finite number"),
        ({"times": TIMES, "omega": random_schedule(4)}, TypeError, "bind"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        fg.Stepper(**options)


def test_a_guided_step_needs_the_unconditional_output():
    (step,) = fg.Stepper(omega=1.0, times=[0, 1])
    with pytest.raises(ValueError, match="needs uncond"):
        step(NOISE, NOISE)


def test_a_late_run_keeps_each_samples_whole_window():
    dial = random_dial(4, window=0.25, shift=3.0).cpu()
    dial.views()["head.weight"].zero_()  # so that a weight is one number, times the step's share in the window
    times, options = time_grid(20, 3.0), {"negative": 0 * COND[0], "omega": dial, "return_omega": True}
    whole = fg.sample(PROBLEM.velocity, NOISE, COND, steps=times, **options)[1]
    opens = (whole > 0).int().argmax(0)
    assert opens.min() + 6 <= 14  # a run from step 14 would miss that window
    for first in (int(opens.min()) + 1, 14):
        late = fg.sample(PROBLEM.velocity, NOISE, COND, steps=times[first:], **options)[1]
        torch.testing.assert_close(late.sum(0), whole.sum(0), atol=1e-3, rtol=0)
        untouched = opens >= first
        torch.testing.assert_close(late[:, untouched], whole[first:, untouched], atol=1e-3, rtol=0)
        recorded = fg.Stepper(omega=dial.bind(COND), times=times[first:], record=True)
        unrecorded = fg.Stepper(omega=dial.bind(COND), times=times[first:])
        torch.testing.assert_close(*(run(stepper, velocity, NOISE, "s") for stepper in (recorded, unrecorded)))
