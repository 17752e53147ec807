"""The network inside the kernels, against the reference in float64."""

import pytest
import torch

import fastguide as fg
from fastguide.sampling.euler import time_grid
from tests.reference import DEVICE, latents, random_dial, random_schedule, stats64, step64


def assert_learned(bound, operands, backend, s=0.3, t=0.4):
    omega = bound.schedule(stats64(*operands, s, t), bound.condition, operands[0][0].numel())
    result = fg.guided_euler_step(*operands, omega=bound, s=s, t=t, backend=backend)
    torch.testing.assert_close(result.double(), step64(*operands, omega, s, t), atol=5e-6, rtol=0)
    return omega


@pytest.mark.parametrize(("shape", "width"), [((3, 2, 8, 8), 12), ((1, 40_001), 777), ((2, 9000), 1)])
@pytest.mark.parametrize("sees_state", [True, False])
def test_matches_float64(shape, width, sees_state, backend):
    bound = random_schedule(width, sees_state=sees_state).bind(torch.randn(shape[0], width, device=DEVICE))
    assert_learned(bound, latents(shape), backend)


def test_device_times_sigmas_and_one_prompt_for_all(backend):
    x, cond, uncond = latents((2, 500))
    bound = random_schedule().bind(torch.randn(1, 24, device=DEVICE).bfloat16()[:, ::2])
    s, t = torch.tensor([[0.0, 0.75], [0.25, 0.875]], device=DEVICE)
    omega = assert_learned(bound, (x, cond, uncond), backend, s, t)
    assert (omega[0] - omega[1]).abs() > 0.01
    result = fg.guided_euler_step(x, -cond, -uncond, omega=bound, sigma=1 - s, sigma_next=1 - t, backend=backend)
    torch.testing.assert_close(result.double(), step64(x, cond, uncond, omega, s, t), atol=5e-6, rtol=0)


def test_a_bound_schedule_follows_every_kind_of_weight_change(backend):
    operands, schedule = latents((1, 500)), random_schedule()
    bound = schedule.bind(torch.randn(1, 12, device=DEVICE))
    seen = [assert_learned(bound, operands, backend)]
    for change in (
        lambda: schedule.load_state_dict(random_schedule().state_dict()),
        lambda: schedule.load_state_dict(random_schedule().state_dict(), assign=True),
        lambda: schedule.weights.data.copy_(random_schedule().weights),  # leaves no trace in the version counter
    ):
        change()
        seen.append(assert_learned(bound, operands, backend))
    assert torch.cat(seen).diff().abs().min() > 1e-3


def test_autocast_does_not_reach_the_network(backend):
    bound, operands = random_schedule().bind(torch.randn(2, 12, device=DEVICE)), latents((2, 500))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_learned(bound, operands, backend)


def test_gradients_reach_the_network(backend):
    operands, schedule = latents((2, 500)), random_schedule().requires_grad_()
    embedding = torch.randn(2, 12, device=DEVICE)
    result = fg.guided_euler_step(*operands, omega=schedule.bind(embedding), s=0.3, t=0.4, backend=backend)
    exact = step64(*operands, schedule(stats64(*operands, 0.3, 0.4), embedding, 500), 0.3, 0.4)
    actual, expected = (torch.autograd.grad(v.square().sum(), schedule.weights)[0] for v in (result, exact))
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("shift", [1.0, 3.0])
def test_the_window_of_a_dial_schedule(shift, backend):
    bound = random_dial(shift=shift).at_strength(0.8).bind(torch.randn(1, 12, device=DEVICE))
    times = torch.tensor(time_grid(5, shift), device=DEVICE)
    omega = assert_learned(bound, latents((5, 200)), backend, times[:-1], times[1:])
    assert 3 <= omega.count_nonzero() <= 4


@pytest.mark.parametrize("samples", [6, 40])
def test_samples_that_repeat_times_prompts_or_latents(samples, backend):
    if samples > 6 and backend == "triton" and DEVICE == "cpu":
        pytest.skip("only the CPU back end treats a large batch apart")
    order = torch.arange(samples, device=DEVICE)
    operands = [v[order // 2] for v in latents((samples, 50))]
    bound = random_schedule().bind(torch.randn(samples, 12, device=DEVICE)[order // 3])
    assert_learned(bound, operands, backend, 0.01 * (order // 4), 0.5)
