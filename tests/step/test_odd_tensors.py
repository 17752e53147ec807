"""Only plain memory reaches a kernel. Everything else gives what the formulas give."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import fastguide as fg
from fastguide.step.linear import Mix, linear_step
from tests.reference import DEVICE, assert_latent, assert_stats, latents, random_schedule, stats64, step64

TIMES = {"s": 0.25, "t": 0.5}
# Each gives a tensor that is not its memory, and the plain one that it equals.
DISGUISES = {
    "lazy negation": lambda v: (torch._neg_view(-v), v),
    "zeros without storage": lambda v: (torch._efficientzerotensor(v.shape, device=v.device), torch.zeros_like(v)),
    "wrapper subclass": lambda v: (TwoTensor(v.clone(), v.clone()), v),
}


def unwrapped(value):
    return value.a if isinstance(value, TwoTensor) else value


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("place", range(6))
def test_each_operand_in_disguise(place, disguise, backend):
    plain = [*latents((2, 64)), *torch.tensor([[3.0, 2.0], [0.25, 0.125], [0.5, 0.75]], device=DEVICE)]
    odd = plain.copy()
    odd[place], plain[place] = DISGUISES[disguise](plain[place])
    result = fg.guided_euler_step(*odd[:3], omega=odd[3], s=odd[4], t=odd[5], backend=backend)
    assert_latent(unwrapped(result), step64(*plain))


@pytest.mark.parametrize("disguise", ["lazy negation", "wrapper subclass"])
def test_statistics_history_and_prompts_in_disguise(disguise, backend):
    (x, cond, uncond), hide = latents((2, 64)), lambda v: DISGUISES[disguise](v)[0]
    stats = fg.geometric_stats(hide(x), cond, uncond, **TIMES, backend=backend)
    assert_stats(unwrapped(stats), stats64(x, cond, uncond, 0.25, 0.5))

    options = {"omega": 0.0, "mix": Mix(0, 0, (2,)), "backend": backend}
    assert torch.equal(unwrapped(linear_step(x, cond, None, history=[hide(uncond)], **options, **TIMES)[0]), 2 * uncond)

    schedule, prompts = random_schedule(), torch.randn(2, 12, device=DEVICE)
    result = fg.guided_euler_step(x, cond, uncond, omega=schedule.bind(hide(prompts)), **TIMES, backend=backend)
    omega = schedule(stats64(x, cond, uncond, 0.25, 0.5), prompts, 64)
    torch.testing.assert_close(unwrapped(result).double(), step64(x, cond, uncond, omega, 0.25, 0.5), atol=5e-6, rtol=0)


@pytest.mark.parametrize("disguise", ["lazy negation", "wrapper subclass"])
def test_out_in_disguise(disguise, backend):
    operands = latents((2, 64))
    out = DISGUISES[disguise](torch.zeros_like(operands[0]))[0]
    fg.guided_euler_step(*operands, omega=3.0, **TIMES, out=out, backend=backend)
    assert_latent(unwrapped(out), step64(*operands, 3.0, 0.25, 0.5))


def test_an_out_that_is_in_a_graph_loses_its_history(backend):
    operands = latents((2, 64))
    leaf = torch.ones_like(operands[0], requires_grad=True)
    result = fg.guided_euler_step(*operands, omega=3.0, **TIMES, out=2 * leaf, backend=backend)
    result.sum().backward()
    assert_latent(result.detach(), step64(*operands, 3.0, 0.25, 0.5))
    assert not leaf.grad.any()


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_arithmetic(pre_dispatch, backend):
    def step(x, cond, uncond, omega):
        return fg.guided_euler_step(x, cond, uncond, omega=omega, **TIMES, backend=backend)

    graph = make_fx(step, pre_dispatch=pre_dispatch)(*latents((2, 64)), torch.tensor(1.0, device=DEVICE))
    others = latents((2, 64))
    assert_latent(graph(*others, torch.tensor(3.0, device=DEVICE)), step64(*others, 3.0, 0.25, 0.5))


def test_real_inputs_under_fake_tensors(backend):
    operands = latents((2, 64))
    with FakeTensorMode(allow_non_fake_inputs=True):
        result, stats = fg.guided_euler_step(*operands, omega=3.0, **TIMES, return_stats=True, backend=backend)
    assert (result.shape, stats.shape) == ((2, 64), (2, 5))
