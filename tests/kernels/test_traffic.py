"""Launches and bytes, counted in Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fastguide as fg
from fastguide.step.linear import Mix, linear_step
from tests.reference import latents, random_schedule

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.interpreter
SHAPE = (2, 4, 50, 101)
PILOT_READS = 16 * 2 * 64 / torch.Size(SHAPE).numel()  # each of 16 programs reads 64 of both velocities
TIMES = {"s": 0.1, "t": 0.2, "backend": "triton"}


@pytest.fixture
def traffic(monkeypatch):
    """Counts half-precision bytes, which in these tests are the latents and nothing else, in units of one latent."""
    seen = SimpleNamespace(launches=0, read=0, written=0, in_kernel=False)
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, launch = builder.create_masked_load, builder.create_masked_store, executor.__call__

    def count(pointers, mask):
        return int(mask.data.sum()) if pointers.get_element_ty().primitive_bitwidth == 16 else 0

    def counted_load(self, pointers, mask, *rest):
        seen.read += count(pointers, mask)
        return load(self, pointers, mask, *rest)

    def counted_store(self, pointers, value, mask, *rest):
        seen.written += count(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def counted_launch(*arguments, **options):
        seen.launches += 1
        seen.in_kernel = True
        launch(*arguments, **options)
        seen.in_kernel = False

    monkeypatch.setattr(builder, "create_masked_load", counted_load)
    monkeypatch.setattr(builder, "create_masked_store", counted_store)
    monkeypatch.setattr(executor, "__call__", counted_launch)
    size = torch.Size(SHAPE).numel()
    seen.summary = lambda: (seen.launches, seen.read / size, seen.written / size)
    return seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (1, 3, 1)),
        ({"return_stats": True}, (1, 3, 1)),
        ({"omega": None, "guidance_scale": torch.ones(2), "s": torch.zeros(2), "return_stats": True}, (1, 3, 1)),
        ({"omega": fg.Interval(2, 0, 1)}, (1, 3, 1)),
        ({"rule": fg.Rescale(0.5)}, (2, pytest.approx(5 + PILOT_READS), 1)),
        ({"rule": fg.ZeroStar()}, (2, 5, 1)),
        ({"rule": fg.APG()}, (2, 5, 1)),
        ({"omega": "learned"}, (2, 6, 1)),
        ({"omega": "learned", "rule": fg.APG(), "return_stats": True, "t": torch.ones(2)}, (2, 6, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("sliced", [False, True])
def test_launches_reads_and_writes(options, expected, sliced, traffic):
    x, cond, uncond = latents(SHAPE, torch.float16)
    if sliced:
        cond = torch.cat([cond, cond], -1)[..., :101]
    if options.get("omega") == "learned":
        options = options | {"omega": random_schedule().bind(torch.randn(2, 12))}
    fg.guided_euler_step(x, cond, uncond, **TIMES | {"omega": 2.0} | options)
    assert traffic.summary() == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x, c, u: fg.guided_euler_step(x, c, u, omega=2, **TIMES, prediction="denoised"), (1, 3, 1)),
        (lambda x, c, u: fg.guided_euler_step(x, c, None, omega=0, **TIMES), (1, 2, 1)),
        (lambda x, c, u: fg.combine(c, u, omega=2, backend="triton"), (1, 2, 1)),
        (
            lambda x, c, u: linear_step(
                x, c, u, omega=2, **TIMES, mix=Mix(1, 1, (1, 1, 1, 1)), history=[x, c, u, x], keep=x.clone()
            ),
            (1, 7, 2),
        ),
    ],
    ids=["denoised", "unguided", "combine", "memory"],
)
def test_every_other_step_is_one_pass_too(call, expected, traffic):
    call(*latents(SHAPE, torch.float16))
    assert traffic.summary() == expected


def test_statistics_alone(traffic):
    fg.geometric_stats(*latents(SHAPE, torch.float16), **TIMES)
    assert traffic.summary() == (1, 3, 0)


def test_the_gradient_of_omega_is_one_more_launch_that_writes_no_latent(traffic):
    omega = torch.ones(2, requires_grad=True)
    x, cond, uncond = latents(SHAPE, torch.float16)
    fg.guided_euler_step(x, cond, uncond, omega=omega, **TIMES).backward(x)
    assert traffic.summary() == (2, 6, 1)


def test_a_learned_step_leaves_pytorch_only_its_result_to_allocate(traffic):
    operands, bound = latents(SHAPE), random_schedule().bind(torch.randn(2, 12))
    fg.guided_euler_step(*operands, omega=bound, **TIMES)
    operators = []

    class Record(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if not traffic.in_kernel and isinstance(result, torch.Tensor) and not any(result is a for a in arguments):
                operators.append(function)
            return result

    with Record():
        fg.guided_euler_step(*operands, omega=bound, s=0.5, t=0.75, backend="triton")
    assert operators == [torch.empty_like]
