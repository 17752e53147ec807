"""The step in float64, written from the paper's formulas, and the comparisons that the tests make with it."""

import pytest
import torch

import fastguide as fg
from fastguide.schedules import DialSchedule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def latents(shape, dtype=torch.float32, velocity_dtype=None):
    x, cond, noise = torch.randn(3, *shape, device=DEVICE).unbind()
    uncond = 0.8 * cond + 0.3 * noise - 0.1 * x
    return x.to(dtype, copy=True), cond.to(velocity_dtype or dtype, copy=True), uncond.to(velocity_dtype or dtype)


def column(value, x):
    return torch.as_tensor(value, dtype=torch.float64, device=x.device).reshape(-1, *[1] * (x.ndim - 1))


def step64(x, cond, uncond, omega, s, t):
    x, cond, uncond = x.double(), cond.double(), uncond.double()
    return x + (column(t, x) - column(s, x)) * ((1 + column(omega, x)) * cond - column(omega, x) * uncond)


def stats64(x, cond, uncond, s, t):
    x, cond, uncond = (v.double().reshape(len(v), -1) for v in (x, cond, uncond))
    delta = cond - uncond
    s, t = (column(v, x)[:, 0].expand(len(x)) for v in (s, t))
    cosine = (x * delta).sum(1) / (x.norm(dim=1) * delta.norm(dim=1))
    return torch.stack([cond.norm(dim=1).log(), delta.norm(dim=1).log(), cosine, (1 - s).log(), (t - s).log()], 1)


def assert_latent(actual, expected, backend="torch"):
    """Bounds the relative norm and the largest error. In half precision that is one rounding: half a unit."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected).abs()
    slack = 2e-6 * expected.abs().max()
    if actual.dtype == torch.float32:
        assert error.norm() <= 1e-6 * expected.norm()
        assert error.max() <= slack
    else:
        truncates = backend == "triton" and DEVICE == "cpu" and actual.dtype == torch.bfloat16  # the interpreter does
        assert (error <= torch.finfo(actual.dtype).eps * (1 if truncates else 0.5) * expected.abs() + slack).all()


def assert_stats(actual, expected):
    assert actual.dtype == torch.float32
    assert not actual.requires_grad
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=0)


def _randomised(schedule):
    schedule.weights.detach().add_(0.05 * torch.randn_like(schedule.weights))
    return schedule.to(DEVICE).requires_grad_(False)


def random_schedule(embedding_dim=12, **options):
    """A network whose every tensor matters, unlike a new one, whose head is zero."""
    return _randomised(fg.LearnedSchedule(embedding_dim=embedding_dim, **options))


def random_dial(embedding_dim=12, **options):
    schedule = _randomised(DialSchedule(embedding_dim, **{"window": 0.45} | options))
    schedule.views()["gate"].mul_(4)  # so that prompts differ in their windows
    return schedule


def diffusers_guider(rule, omega):
    guiders = pytest.importorskip("diffusers.guiders")
    if isinstance(rule, fg.Rescale):
        guider = guiders.ClassifierFreeGuidance(omega + 1, guidance_rescale=rule.phi)
    elif isinstance(rule, fg.ZeroStar):
        guider = guiders.ClassifierFreeZeroStarGuidance(omega + 1, zero_init_steps=0)
    else:
        guider = guiders.AdaptiveProjectedGuidance(
            omega, adaptive_projected_guidance_rescale=rule.norm_threshold, eta=rule.eta, use_original_formulation=True
        )
    guider.set_state(0, 10, None)
    return guider
