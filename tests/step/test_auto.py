"""`"auto"` tries the kernels once for each kind of call, and falls back to the reference if they fail."""

import warnings

import pytest
import torch

import fastguide as fg
from fastguide.step import auto, table
from fastguide.step.linear import Mix, linear_step
from tests.reference import DEVICE, assert_latent, assert_stats, latents, random_dial, stats64, step64

TIMES = {"s": 0.25, "t": 0.5}


@pytest.fixture
def kernels(monkeypatch):
    name = table.kernels_for(torch.zeros(1, device=DEVICE))
    pytest.importorskip(table.BACKENDS[name].package)
    monkeypatch.setattr(auto, "_chosen", {})
    monkeypatch.setattr(auto, "_warned", set())
    return table.MODULES[name]


def raises(*_, **__):
    raise RuntimeError("Failed to find C compiler.\nAnd more.")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sound_kernels_are_chosen_for_every_kind_and_draw_no_number(kernels, dtype):
    x, cond, uncond = operands = latents((3, 40), dtype)
    bound, state = random_dial().bind(torch.randn(3, 12, device=DEVICE)), torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        for options in ({}, {"return_stats": True}, {"rule": fg.Rescale()}, {"rule": fg.APG()}, {"omega": bound}):
            fg.guided_euler_step(*operands, **{"omega": 3.0} | options, sigma=0.5, sigma_next=0.25)
        fg.geometric_stats(*operands, **TIMES, prediction="denoised")
        fg.combine(cond, uncond, omega=2.0)
        linear_step(*operands, omega=2.0, **TIMES, mix=Mix(1, 1, (1,)), history=[x], keep=x.clone(), forecast=(1, 1))
        fg.guided_euler_step(x, cond.requires_grad_(), uncond, omega=3.0, **TIMES).sum().backward()
    assert list(auto._chosen.values()) == [kernels] * 9
    assert torch.equal(state, torch.get_rng_state())


def test_kernels_that_cannot_run_leave_the_reference_and_one_line(kernels, monkeypatch):
    for name in ("step", "stats", "backward"):
        monkeypatch.setattr(kernels, name, raises)
    x, cond, uncond = latents((2, 40))
    with warnings.catch_warnings(record=True, action="always") as said:
        assert_stats(fg.geometric_stats(x, cond, uncond, **TIMES), stats64(x, cond, uncond, 0.25, 0.5))
        result = fg.guided_euler_step(x, cond.requires_grad_(), uncond, omega=3.0, **TIMES)
        result.sum().backward()
    assert_latent(result.detach(), step64(x, cond.detach(), uncond, 3.0, 0.25, 0.5))
    assert (cond.grad == 1).all()
    (line,) = [str(warning.message) for warning in said if "fastguide" in str(warning.message)]
    assert "Failed to find C compiler.). It needs a" in line


def test_a_wrong_kernel_is_left_for_its_own_kind_only(kernels, monkeypatch):
    sound = kernels.step
    monkeypatch.setattr(kernels, "step", lambda o, private: sound(o._replace(rule=None), private))
    operands, options = latents((2, 40)), {"omega": 3.0, "rule": fg.Rescale(0.7), **TIMES}
    with pytest.warns(UserWarning, match="its result is wrong"):
        result = fg.guided_euler_step(*operands, **options)
    assert torch.equal(result, fg.guided_euler_step(*operands, **options, backend="torch"))
    fg.guided_euler_step(*operands, omega=3.0, **TIMES)
    assert kernels in auto._chosen.values()


def test_a_back_end_that_is_named_never_falls_back(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "step", raises)
    operands = latents((2, 40))
    with pytest.raises(RuntimeError, match="C compiler"):
        fg.guided_euler_step(*operands, omega=3.0, **TIMES, backend=table.kernels_for(operands[0]))
