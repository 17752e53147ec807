"""The rules against diffusers' guiders, and the kernels against the reference."""

import pytest
import torch

import fastguide as fg
from tests.reference import DEVICE, assert_latent, assert_stats, diffusers_guider, latents, random_schedule, stats64

RULES = [fg.Rescale(0.7), fg.ZeroStar(), fg.APG(eta=0.3, norm_threshold=5.0), fg.APG(eta=0.0, norm_threshold=0.0)]
pytestmark = pytest.mark.parametrize("rule", RULES, ids=repr)
TIMES = {"sigma": 0.8, "sigma_next": 0.5}


def diffusers_step(rule, x, cond, uncond, omega):
    guider = diffusers_guider(rule, omega)
    return x.double() - 0.3 * guider.forward(cond.double(), uncond.double()).pred


@pytest.mark.parametrize("omega", [-0.5, 4.0])
@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 4, 33, 41)])
def test_equals_diffusers(rule, shape, omega, backend):
    operands = latents(shape)
    result, stats = fg.guided_euler_step(*operands, omega=omega, **TIMES, rule=rule, return_stats=True, backend=backend)
    assert_latent(result, diffusers_step(rule, *operands, omega))
    assert_stats(stats, stats64(operands[0], -operands[1], -operands[2], 0.2, 0.5))


def test_a_large_mean_or_a_tiny_uncond_costs_no_accuracy(rule, backend):
    x, cond, uncond = latents((2, 5000))
    for velocities in [(cond + 300, uncond + 300), (cond, 1e-3 * uncond)]:
        result = fg.guided_euler_step(x, *velocities, omega=0.5, **TIMES, rule=rule, backend=backend)
        assert_latent(result, diffusers_step(rule, x, *velocities, 0.5))


def test_is_v_cond_at_zero(rule, backend):
    operands = latents((2, 500))
    plain = fg.guided_euler_step(*operands, omega=0.0, **TIMES, backend=backend)
    assert torch.equal(fg.guided_euler_step(*operands, omega=0.0, **TIMES, rule=rule, backend=backend), plain)


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_is_finite_on_flat_input(rule, value, backend):
    flat = torch.full((2, 100), value, device=DEVICE)
    result = fg.guided_euler_step(flat, flat, flat, omega=3.0, **TIMES, rule=rule, backend=backend)
    torch.testing.assert_close(result, 0.7 * flat)
    leaf = flat.clone().requires_grad_()
    fg.guided_euler_step(flat, leaf, flat, omega=3.0, **TIMES, rule=rule, backend=backend).sum().backward()
    assert leaf.grad.isfinite().all()


def test_learned_and_per_sample_weights(rule, backend):
    x, cond, uncond = latents((2, 4, 1500))
    cond = cond.mT.contiguous().mT
    schedule, embedding = random_schedule(), torch.randn(2, 12, device=DEVICE)
    omega = schedule(fg.geometric_stats(x, cond, uncond, **TIMES), embedding, 6000)
    expected = [
        fg.guided_euler_step(x, cond, uncond, omega=float(w), **TIMES, rule=rule, backend="torch") for w in omega
    ]
    for weight in (omega, schedule.bind(embedding)):
        result = fg.guided_euler_step(x, cond, uncond, omega=weight, **TIMES, rule=rule, backend=backend)
        torch.testing.assert_close(result, torch.stack([expected[0][0], expected[1][1]]))


def test_gradients_equal_those_of_diffusers(rule, backend):
    operands = [v.requires_grad_() for v in latents((2, 200))]
    result = fg.guided_euler_step(*operands, omega=2.0, **TIMES, rule=rule, backend=backend)
    expected = torch.autograd.grad(diffusers_step(rule, *operands, 2.0).square().sum(), operands)
    torch.testing.assert_close(torch.autograd.grad(result.square().sum(), operands), expected)
