"""The step with memory, and what is built on it: denoised predictions, unguided steps and `combine`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastguide as fg
from fastguide.step.linear import Mix, Prediction, linear_step
from tests.reference import (
    DEVICE,
    assert_latent,
    assert_stats,
    column,
    diffusers_guider,
    latents,
    random_schedule,
    stats64,
    step64,
)

RULES = [None, fg.Rescale(0.7), fg.ZeroStar(), fg.APG(eta=0.3, norm_threshold=5.0)]
TIMES = {"s": 0.25, "t": 0.5}


def guided64(cond, uncond, omega, rule=None):
    cond, uncond = cond.double(), uncond.double()
    return diffusers_guider(rule, omega).forward(cond, uncond).pred if rule else cond + omega * (cond - uncond)


def test_any_combination_with_any_history(backend):
    weights = st.floats(0.25, 2) | st.floats(-2, -0.25)

    @settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @given(weights, weights, st.lists(weights, max_size=4), weights, weights, st.integers(1, 5000), st.booleans())
    def run(state, velocity, earlier, from_x, from_output, size, strided):
        x, cond, uncond = latents((2, size))
        history = [latents((2, 2 * size))[0][:, ::2] if strided else latents(x.shape)[0] for _ in earlier]
        keep = history[-1] if history else torch.full_like(x, math.nan)
        guided = from_x * x.double() + from_output * guided64(cond, uncond, 3.0)
        terms = [
            state * x.double(),
            velocity * guided,
            *(w * v.double() for w, v in zip(earlier, history, strict=True)),
        ]
        options = {"mix": Mix(state, velocity, tuple(earlier)), "prediction": Prediction(from_x, from_output)}
        result, _ = linear_step(
            x, cond, uncond, omega=3, **TIMES, **options, history=history, keep=keep, backend=backend
        )
        assert_latent(result, sum(terms))
        assert_latent(keep, guided)

    run()


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_half_precision_with_a_float32_history_rules_and_a_network(rule, backend):
    x, cond, uncond = latents((1, 3, 1001), torch.bfloat16)
    earlier, keep, bound = torch.randn_like(x.float()), x.float(), random_schedule().bind(torch.randn(1, 12).to(DEVICE))
    guided = guided64(cond, uncond, bound.weight(x, stats64(x, cond, uncond, **TIMES)).item(), rule)
    options = {"mix": Mix(0.9, 0.3, (-0.2,)), "history": [earlier], "keep": keep, "rule": rule, "with_stats": True}
    result, stats = linear_step(x, cond, uncond, omega=bound, **TIMES, **options, backend=backend)
    assert_latent(result, 0.9 * x.double() + 0.3 * guided - 0.2 * earlier.double(), backend)
    assert_latent(keep, guided)
    assert_stats(stats, stats64(x, cond, uncond, **TIMES))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "count"), [(7, 0), (1001, 2), (70_001, 4)])
def test_a_forecast_is_checked_in_the_same_pass(size, count, dtype, backend):
    x, cond, uncond = latents((2, size), dtype)
    history, forecast = [latents(x.shape, dtype)[0] for _ in range(count)], (0.3, 1.5, -0.7, 0.2, 0.9)[: 1 + count]
    guided = 0.5 * x.double() - 2 * guided64(cond, uncond, 3.0)
    miss = guided - sum(weight * term.double() for weight, term in zip(forecast, (x, *history), strict=True))
    expected = 0.9 * x.double() + 0.3 * guided + sum(0.5 * term.double() for term in history)
    options = {"mix": Mix(0.9, 0.3, (0.5,) * count), "prediction": Prediction(0.5, -2.0), "backend": backend}
    options |= {"history": history, "keep": history[-1] if history else None, "forecast": forecast}
    result, sums = linear_step(x, cond, uncond, omega=3, **TIMES, **options)
    assert_latent(result, expected, backend)
    torch.testing.assert_close(sums, torch.stack([miss, x.double()], 1).square().sum(2).float(), rtol=1e-4, atol=0)


def test_gradients_reach_the_history(backend):
    x, cond, uncond = latents((2, 50))
    earlier = torch.randn_like(x, requires_grad=True)
    result, _ = linear_step(
        x, cond, uncond, omega=1, **TIMES, mix=Mix(1, 1, (0.5,)), history=[earlier], backend=backend
    )
    assert (torch.autograd.grad(result.sum(), earlier)[0] == 0.5).all()


def test_memory_that_a_kernel_would_misread_is_refused():
    x, memory = torch.ones(2, 3), torch.ones(7)
    for options, message in [
        ({"mix": Mix(1, 1, (1,) * 5), "history": [x] * 5}, "at most 4"),
        ({"mix": Mix(1, 1), "history": [x]}, "a weight for each"),
        ({"mix": Mix(1, 1, (1,)), "history": [x[:1]]}, "has shape"),
        ({"keep": x[:1].expand(2, 3)}, "expanded"),
        ({"mix": Mix(1, 1, (1,)), "history": [memory[:6].view(2, 3)], "keep": memory[1:].view(2, 3)}, "shares memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear_step(x, x, x, omega=1, **TIMES, **options)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("times", [{"s": 0.25, "t": 0.5}, {"sigma": 0.75, "sigma_next": 0.5}], ids=["s", "sigma"])
def test_a_denoised_prediction_is_the_step_of_its_velocity(rule, times, backend):
    x, cond, uncond = latents((2, 5001))
    velocities = [(v.double() - x.double()) / 0.75 for v in (cond, uncond)]
    options = {"prediction": "denoised", "backend": backend}
    result, stats = fg.guided_euler_step(x, cond, uncond, omega=3.0, **times, **options, rule=rule, return_stats=True)
    assert_latent(result, x.double() + 0.25 * guided64(*velocities, 3.0, rule))
    assert_stats(stats, stats64(x, *velocities, **TIMES))
    assert_stats(fg.geometric_stats(x, cond, uncond, **times, **options), stats64(x, *velocities, **TIMES))


def test_denoised_predictions_on_large_sigmas_down_to_zero(backend):
    x, cond, uncond = (v.requires_grad_() for v in latents((4, 300)))
    sigma, sigma_next = torch.tensor([[14.6, 1e-3, 2.0, 0.0], [9.0, 0.0, 2.0, 0.0]], device=DEVICE)
    ratio = column(sigma_next.double() / sigma, x).nan_to_num(1.0)
    expected = ratio * x.double() + (1 - ratio) * guided64(cond, uncond, 2.0)
    options = {"omega": 2, "sigma": sigma, "sigma_next": sigma_next, "prediction": "denoised", "backend": backend}
    with torch.no_grad():
        assert_latent(fg.guided_euler_step(x, cond, uncond, **options), expected)
    ours = torch.autograd.grad(fg.guided_euler_step(x, cond, uncond, **options).sum(), (x, cond, uncond))
    torch.testing.assert_close(ours, torch.autograd.grad(expected.sum(), (x, cond, uncond)))


@pytest.mark.parametrize(
    "weight",
    [{"omega": 0}, {"guidance_scale": 1}, {"omega": fg.Interval(3, 0.5, 1)}, {"omega": torch.zeros(2)}],
    ids=str,
)
def test_a_weight_of_zero_needs_no_unconditional_output(weight, backend):
    x, cond, _ = latents((2, 301))
    if "tensor" in str(weight) and DEVICE != "cpu":
        pytest.skip("the weight would move to the device, where it cannot be seen")
    result = fg.guided_euler_step(x, cond, None, **weight, **TIMES, rule=fg.Rescale(0.5), backend=backend)
    assert_latent(result, step64(x, cond, cond, 0, **TIMES))


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_combine(rule, dtype, backend):
    _, cond, uncond = latents((2, 4, 1001), dtype)
    result = fg.combine(cond, uncond, guidance_scale=4.5, rule=rule, backend=backend)
    assert result.dtype == dtype
    assert_latent(result, guided64(cond, uncond, 3.5, rule), backend)
    assert torch.equal(fg.combine(cond, None, omega=fg.Constant(0), rule=rule, backend=backend), cond)


def test_combine_compiles_and_has_gradients(backend):
    _, cond, uncond = latents((2, 50))
    omega = torch.tensor([0.5, 2.0], device=DEVICE, requires_grad=True)
    result = torch.compile(fg.combine, fullgraph=True, backend="aot_eager")(cond, uncond, omega=omega, backend=backend)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), omega)[0], (cond - uncond).sum(1))
    with pytest.raises(TypeError, match="knows no time"):
        fg.combine(cond, uncond, omega=fg.Interval(2, 0, 1))
