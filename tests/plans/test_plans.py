"""Plans in `fg.sample` and in a loop of the user's, on samples and conditions that calibration never saw."""

import functools
import math

import pytest
import torch

import fastguide as fg
from fastguide.sampling.grid import time_grid
from tests.plans.flows import CLASSES, NEGATIVE, SIZE, made_sensitive, mixture, problem
from tests.reference import random_dial

STOCK = {"omega": 3.0, "steps": 30, "shift": 3.0}


def run(seed=1, velocity=mixture, count=32, dtype=torch.float32, **options):
    """The samples, and the model's passes for each."""
    batches = []

    def counted(x, s, cond):
        batches.append(len(x))
        return velocity(x, s, cond).to(dtype)

    noise, cond = problem(count, seed)
    return fg.sample(counted, noise, cond, negative=NEGATIVE, **STOCK | options), sum(batches) / count


def calibrated(**options):
    plan = fg.Plan()
    run(0, count=16, calibrate=plan, **options)
    return plan


def error(x, stock):
    """The geometric mean over samples, as a mean PSNR is."""
    return ((x - stock).norm(dim=1) / stock.norm(dim=1)).log().mean().exp()


def lead(plan, **options):
    """The error of as many plain steps over the plan's, and the plan's share of the passes."""
    (stock, whole), (ours, passes) = run(**options), run(plan=plan, **options)
    fewer = run(**options | {"steps": math.ceil((STOCK | options)["steps"] * passes / whole)})[0]
    return error(fewer, stock) / error(ours, stock), passes / whole


@pytest.fixture(scope="module")
def plan():
    return calibrated()


@pytest.mark.parametrize("speed", [2, 3, 4])
def test_it_is_far_closer_than_fewer_steps_within_its_share(plan, speed):
    gain, share = lead(plan.at_speed(speed))
    assert gain > 2
    assert 1 / speed - 1 / 30 < share <= 1 / speed


def test_calibration_gives_the_ordinary_samples_for_half_as_many_passes_again_and_then_for_no_more():
    plan, (stock, passes) = fg.Plan(), run(0, count=16)
    for expected in (1.5 * passes, passes):
        x, taken = run(0, count=16, calibrate=plan)
        assert torch.equal(x, stock)
        assert taken == expected
    assert (plan.speed, plan.samples, len(plan.recordings)) == (2, 32, 1)


def test_calls_and_processes_add_up():
    noise, cond = problem(8, 0)
    whole, merged = fg.Plan(), fg.Plan()
    fg.sample(mixture, noise, cond, negative=NEGATIVE, **STOCK, calibrate=whole)
    for rows in (slice(0, 1), slice(1, 4), slice(4, 8)):
        fg.sample(mixture, noise[rows], cond[rows], negative=NEGATIVE, **STOCK, calibrate=(part := fg.Plan()))
        merged.merge(part)
    (ours,), (expected,) = merged.recordings, whole.recordings
    torch.testing.assert_close(ours.gram, expected.gram, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.responses, expected.responses, rtol=1e-2, atol=1e-2)


def test_it_is_exact_where_the_velocity_is_a_polynomial_in_time():
    def cubic(x, s, cond):
        return torch.stack([s**k for k in range(4)], 1) @ torch.eye(4, SIZE) * (1 + cond[:, :1]) + 0 * x

    plan = calibrated(velocity=cubic).at_speed(4)
    assert error(run(velocity=cubic, plan=plan)[0], run(velocity=cubic)[0]) < 1e-3


def test_the_response_to_an_error_is_measured():
    (recording,) = calibrated(velocity=lambda x, s, cond: -2.5 * x + s[:, None].cos(), omega=0.0).recordings
    probed = recording.responses[0, recording.responses[0, :, 0, 0] > 0]
    assert len(probed) == 13
    along, squared = (probed[:, row, 1] / probed[:, 0, 0] for row in (0, 1))
    assert along == pytest.approx(-2.5, abs=1e-2)
    assert squared == pytest.approx(2.5**2, abs=5e-2)


def test_steps_move_to_where_a_model_amplifies_errors(plan):
    sensitive = made_sensitive(mixture, SIZE, gain=30.0, pairs=6)
    noise, cond = problem(32, 1)
    start, nudged = (
        fg.sample(sensitive, noise + e, cond, negative=NEGATIVE, **STOCK) for e in (0, 1e-3 * noise.flip(1))
    )
    assert (nudged - start).norm() > 4e-3 * noise.norm()
    own = calibrated(velocity=sensitive)
    early = [sum(step.s < 0.2 for step in fg.Stepper(omega=3, times=time_grid(30, 3), plan=p)) for p in (plan, own)]
    assert early[1] >= early[0] + 3
    assert lead(own, velocity=sensitive)[0] > 2


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 24},
        {"steps": 50},
        {"shift": 5.0},
        {"omega": 0.0},
        {"omega": 6.0},
        {"omega": torch.linspace(2, 4, 32)},
        {"omega": fg.Interval(3.0, 0.15, 0.6)},
        {"omega": fg.ClampLinear(4.0, 1.0)},
        {"rule": fg.Rescale(0.7)},
        {"dtype": torch.bfloat16},
    ],
    ids=lambda change: str(change)[:40],
)
def test_it_serves_calls_that_it_did_not_record(plan, change):
    gain, share = lead(plan.at_speed(3), **change)
    assert gain > 1.5
    assert share <= 1 / 3 + 1e-6


def test_a_call_that_starts_late_is_served(plan):
    times = time_grid(30, 3.0)[12:]
    noise, cond = problem(32, 1)
    x = fg.sample(mixture, noise, cond, negative=NEGATIVE, omega=3.0, steps=time_grid(30, 3.0)[:13])
    stock, ours, fewer = (
        fg.sample(mixture, x, cond, negative=NEGATIVE, omega=3.0, **options)
        for options in ({"steps": times}, {"steps": times, "plan": plan.at_speed(3)}, {"steps": times[::3]})
    )
    assert 2 * error(ours, stock) < error(fewer, stock)


def test_steps_outside_the_recording_all_run(plan):
    times = time_grid(30, 0.4)
    ran = [step.s for step in fg.Stepper(omega=3.0, times=times, plan=plan.at_speed(4))]
    assert {s for s in times[:-1] if s > time_grid(30, 3.0)[-2]} < set(ran)
    with pytest.warns(UserWarning, match="100% of its model passes"):
        ours = run(plan=calibrated(omega=0.0))[0]
    assert error(ours, run()[0]) < 1e-4


def test_a_short_call_runs_more_steps_and_not_a_poor_picture(plan):
    with pytest.warns(UserWarning, match="too unlike"):
        ours, passes = run(plan=plan.at_speed(4), steps=8)
    assert passes > 2 * 2
    assert error(ours, run(steps=8)[0]) < 0.1


def test_a_learned_schedule_works_at_any_strength_once_it_has_been_recorded(plan):
    schedule = random_dial(CLASSES, shift=3.0)
    own = calibrated(omega=schedule)
    gain, share = lead(own, omega=schedule)
    assert gain > 1.5
    assert share <= 0.5
    gain, share = lead(own, omega=schedule.at_strength(0.9))
    assert gain > 1.5
    assert share <= 0.5
    for wrong, omega in [(plan, schedule), (own, random_dial(CLASSES, shift=3.0)), (own, 3.0)]:
        with pytest.warns(UserWarning, match="runs as stock: the plan has recorded no call with"):
            ours, passes = run(plan=wrong, omega=omega)
        assert (error(ours, run(omega=omega)[0]), passes) == (0, run(omega=omega)[1])


def test_what_a_model_does_to_its_guided_velocity_is_kept():
    def adjust(guided, cond):
        return guided * cond.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True)

    assert lead(calibrated(adjust=adjust).at_speed(3), adjust=adjust)[0] > 2


@pytest.mark.parametrize("prediction", ["velocity", "denoised"])
@pytest.mark.parametrize("exploding", [False, True])
def test_a_loop_with_sigmas_that_inpaints(prediction, exploding):
    times = time_grid([0.05 + 0.95 * i / 30 for i in range(31)]) if exploding else time_grid(30, 3.0)
    sigmas, known = [(1 - s) / s if exploding else 1 - s for s in times], torch.arange(SIZE) < 8

    def loop(seed, sigmas=sigmas, **options):
        noise, cond = problem(16, seed)
        x = noise * sigmas[0]
        for step in fg.Stepper(omega=3.0, sigmas=sigmas, prediction=prediction, **options):
            flow = x * step.s if exploding else x
            outputs = [flow + (1 - step.s) * mixture(flow, torch.full((16,), step.s), c) for c in (cond, 0 * cond)]
            x = step(x, *(d if prediction == "denoised" else (x - d) / step.sigma for d in outputs))
            x = torch.where(known, step.sigma_next * noise, x)
        return x

    plan, stock = fg.Plan(), loop(1)
    assert torch.equal(loop(0, calibrate=plan), loop(0))
    assert 2 * error(loop(1, plan=plan.at_speed(3)), stock) < error(loop(1, sigmas[::3]), stock)


def test_each_jump_is_one_step_and_nothing_is_left_over(plan, monkeypatch):
    first, calls, step = run(plan=plan)[0], [], fg.step.backends.step
    run(3, plan=plan, count=5, steps=40)
    monkeypatch.setattr("fastguide.plans.route.choose_steps", None)  # the fit is kept
    monkeypatch.setattr("fastguide.step.backends.step", lambda *arguments: calls.append(1) or step(*arguments))
    assert torch.equal(run(plan=plan)[0], first)
    assert len(calls) == 15


def test_speed_one_is_the_stock_call(plan):
    assert error(run(plan=plan.at_speed(1))[0], run()[0]) < 1e-4


@pytest.mark.parametrize(
    ("options", "reason"), [({"steps": 501}, "at most 500 steps"), ({"velocity": lambda x, *_: x * math.nan}, "NaN")]
)
def test_calibration_never_fails_a_call(options, reason):
    with pytest.warns(UserWarning, match=f"not recorded: .*{reason}"):
        ours = run(calibrate=(plan := fg.Plan()), count=2, **options)[0]
    torch.testing.assert_close(ours, run(count=2, **options)[0], atol=0, rtol=0, equal_nan=True)
    assert not plan.samples


def test_a_full_plan_lets_calls_pass():
    plan = fg.Plan()
    for omega in range(64):
        run(calibrate=plan, count=1, steps=2, omega=omega)
    with pytest.warns(UserWarning, match="the plan is full"):
        run(calibrate=plan, count=1, steps=2, omega=64)
    assert len(plan.recordings) == 64


def noisy_loop(stepper, noise=0.05):
    x, cond = problem(8, 1)
    torch.manual_seed(0)
    for step in stepper:
        x = step(x, *(mixture(x, torch.full((8,), step.s), c) for c in (cond, 0 * cond)))
        x += noise * step.sigma_next * torch.randn_like(x)
    return x


def test_a_loop_that_adds_noise_is_never_jumped_silently(plan):
    stepper = functools.partial(fg.Stepper, omega=3.0, times=time_grid(30, 3.0))
    stock, own = noisy_loop(stepper()), fg.Plan()
    assert torch.equal(noisy_loop(stepper(calibrate=own)), stock)
    with pytest.warns(UserWarning, match="runs as stock"):
        assert torch.equal(noisy_loop(stepper(plan=own)), stock)
    with pytest.raises(ValueError, match="adds noise between steps"):
        noisy_loop(stepper(plan=plan))


def test_a_speed_says_once_that_it_cannot_serve_such_a_loop_and_costs_it_nothing():
    stepper = functools.partial(fg.Stepper, omega=3.0, times=time_grid(30, 3.0))
    stock, ours = noisy_loop(stepper()), stepper(speed=2)
    with pytest.warns(UserWarning, match="runs as stock: this loop adds noise") as said:
        assert all(torch.equal(noisy_loop(steps), stock) for steps in (list(ours), ours, ours))
    assert ([each.filename for each in said], ours.report.rows) == ([__file__], 2 * 8 * 30)


def test_a_stepper_with_a_speed_learns_from_its_first_loop():
    stepper = fg.Stepper(omega=3.0, times=time_grid(30, 3.0), speed=3)
    assert len(stepper) == 45
    stock, ours = noisy_loop(stepper, 0), noisy_loop(stepper, 0)
    assert (len(stepper), stepper.report.rows, stepper.report.plan.samples) == (10, 160, 8)
    assert 0 < (ours - stock).norm() / stock.norm() < 2 * stepper.report.error < 0.1
    assert torch.equal(noisy_loop(list(stepper), 0), ours)


def test_misuse_is_named(plan):
    times, x = time_grid(30, 3.0), torch.ones(1, SIZE)
    for call, message in [
        (lambda: run(plan=fg.Plan()), "plan is empty"),
        (lambda: run(plan="runs/plan"), "must be an fg.Plan"),
        (lambda: run(plan=plan, calibrate=plan), "not both"),
        (lambda: plan.at_speed(0.5), "at least 1"),
        (lambda: plan.at_speed(math.nan), "at least 1"),
        (lambda: run(plan=plan, max_error=0), "positive number"),
        (lambda: run(speed=2), "need plan= or calibrate="),
        (lambda: fg.Stepper(times=times, max_error=math.inf), "give speed or plan"),
        (lambda: list(fg.Stepper(omega=3, sigmas=[14.0, 3.0, 0.0], plan=plan)), "another backbone"),
        (lambda: list(fg.Stepper(omega=3, times=times, plan=plan))[1](x, x, x), "in order"),
        (lambda: next(iter(fg.Stepper(omega=3, times=times, plan=plan))).combine(x, x, x), "solver of your own"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
