"""Autograd and torch.compile through the step."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import fastguide as fg
from tests.reference import DEVICE, assert_latent, assert_stats, latents, random_schedule, stats64, step64


def gradients(step, inputs, wanted, cotangent):
    leaves = [v.detach().requires_grad_(i in wanted) for i, v in enumerate(inputs)]
    return torch.autograd.grad(step(*leaves), [leaves[i] for i in wanted], cotangent)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (3,), (0, 1, 2, 3), (3, 4)])
@pytest.mark.parametrize("omega", [torch.tensor(2.5), torch.tensor([0.5, 3.0])], ids=["0-d", "per-sample"])
def test_gradients_match_float64(omega, wanted, backend):
    inputs = (*latents((2, 3, 2001)), omega.to(DEVICE), torch.tensor([0.5, 0.9], device=DEVICE))
    cotangent = (inputs[1] + 1).mT.contiguous().mT
    actual = gradients(
        lambda x, c, u, w, t: fg.guided_euler_step(x, c, u, omega=w, s=0.25, t=t, backend=backend),
        inputs,
        wanted,
        cotangent,
    )
    exact = [v.double() for v in inputs]
    expected = gradients(lambda x, c, u, w, t: step64(x, c, u, w, 0.25, t), exact, wanted, cotangent.double())
    for a, e in zip(actual, expected, strict=True):
        assert_latent(a, e)


def test_gradients_with_sigmas_a_scale_and_mixed_dtypes(backend):
    x, cond, uncond = latents((2, 500), torch.float32, torch.float16)
    scale = torch.tensor([1.0, 5.0], device=DEVICE, requires_grad=True)
    result, stats = fg.guided_euler_step(
        x,
        cond.requires_grad_(),
        uncond,
        guidance_scale=scale,
        sigma=0.75,
        sigma_next=0.5,
        return_stats=True,
        backend=backend,
    )
    result.sum().backward()
    assert not stats.requires_grad
    assert torch.equal(cond.grad, (-0.25 * scale.detach()).half()[:, None].expand_as(cond))
    torch.testing.assert_close(scale.grad, -0.25 * (cond.float() - uncond.float()).sum(1))


@pytest.mark.parametrize("target", range(3))
def test_gradients_with_out(target, backend):
    operands = latents((2, 100))
    expected = 0.5 * (operands[1] - operands[2]).sum(1)
    omega = torch.ones(2, device=DEVICE, requires_grad=True)
    fg.guided_euler_step(*operands, omega=omega, s=0.0, t=0.5, out=operands[target], backend=backend).sum().backward()
    torch.testing.assert_close(omega.grad, expected)


def test_autograd_notices_a_write_through_out(backend):
    x, cond, uncond = latents((2, 100))
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    fg.guided_euler_step(x, cond, uncond, omega=1.0, s=0.0, t=0.5, out=x, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("which", range(6), ids=["x", "v_cond", "v_uncond", "omega", "s", "t"])
@pytest.mark.parametrize("scalar_shape", [(), (2,)])
def test_forward_derivatives_match_float64(which, scalar_shape, backend):
    inputs = [*latents((2, 50)), *(torch.full(scalar_shape, value) for value in (2.5, 0.25, 0.5))]
    tangent = torch.randn_like(inputs[which])

    def with_input(step):
        return lambda value: step(*inputs[:which], value, *inputs[which + 1 :])

    ours = with_input(lambda x, c, u, w, s, t: fg.guided_euler_step(x, c, u, omega=w, s=s, t=t, backend=backend))
    expected = torch.func.jvp(with_input(step64), (inputs[which],), (tangent,))[1]
    assert_latent(torch.func.jvp(ours, (inputs[which],), (tangent,))[1], expected)
    with forward_ad.dual_level():
        assert_latent(forward_ad.unpack_dual(ours(forward_ad.make_dual(inputs[which], tangent))).tangent, expected)


def test_second_derivatives_batched_gradients_and_vmap(backend):
    x, cond, uncond = latents((2, 7))
    omega = torch.tensor([0.5, 3.0], device=DEVICE)

    def ours(cond, omega):
        return fg.guided_euler_step(x, cond, uncond, omega=omega, s=0.25, t=0.5, backend=backend)

    def exact(cond, omega):
        return step64(x, cond, uncond, omega, 0.25, 0.5).float()

    for transform in (
        lambda step: torch.autograd.functional.hessian(lambda *v: step(*v).square().sum(), (cond, omega)),
        lambda step: torch.autograd.functional.jacobian(step, (cond, omega), vectorize=True),
        lambda step: torch.func.jacrev(step, (0, 1))(cond, omega),
        lambda step: torch.vmap(step, (None, 0))(cond, omega),
    ):
        torch.testing.assert_close(transform(ours), transform(exact))


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def test_compiles_whole_and_follows_changing_floats(counter, backend):
    operands = latents((2, 4, 50))

    @torch.compile(fullgraph=True, backend=counter)
    def step(x, cond, uncond, omega, s, t):
        result, stats = fg.guided_euler_step(x, cond, uncond, omega=omega, s=s, t=t, return_stats=True, backend=backend)
        return result, stats, fg.geometric_stats(x, cond, uncond, s=s, t=t, backend=backend)

    for i in range(12):
        omega, s, t = 1.5 + i, 0.01 + i / 20, 0.1 + i / 15
        result, *stats = step(*operands, omega, s, t)
        assert_latent(result, step64(*operands, omega, s, t))
        for each in stats:
            assert_stats(each, stats64(*operands, s, t))
    assert counter.frame_count <= 2  # once with constants, once with symbols


@pytest.mark.parametrize("rule", [None, fg.APG(eta=0.2, norm_threshold=3.0)])
@pytest.mark.parametrize("kind", ["interval", "learned", "learned with gradients"])
def test_schedules_and_rules_compile(kind, rule, counter, backend):
    operands = latents((2, 4, 50))
    schedule = fg.Interval(3, 0.1, 0.5) if kind == "interval" else random_schedule().requires_grad_(kind != "learned")
    omega = schedule.bind(torch.randn(2, 12, device=DEVICE))

    def step(x, cond, uncond, s):
        return fg.guided_euler_step(x, cond, uncond, omega=omega, s=s, t=s + 0.1, rule=rule, out=x, backend=backend)

    s = torch.tensor([0.2, 0.7], device=DEVICE)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    torch.testing.assert_close(compiled(operands[0].clone(), *operands[1:], s), step(*operands, s))


def test_inductor_gradients_match_float64(backend):
    def step(x, cond, uncond, omega):
        return fg.guided_euler_step(x, cond, uncond, omega=omega, s=0.25, t=0.5, backend=backend)

    torch.compiler.reset()
    inputs = (*latents((2, 300)), torch.tensor([0.5, 3.0], device=DEVICE))
    actual = gradients(torch.compile(step, fullgraph=True), inputs, range(4), inputs[1])
    exact = [v.double() for v in inputs]
    for a, e in zip(actual, gradients(lambda *v: step64(*v, 0.25, 0.5), exact, range(4), exact[1]), strict=True):
        assert_latent(a, e)
