"""Each step beside its peers and beside a copy of the same bytes. Every call has new times, as in a sampling loop."""

import itertools
import math

import pytest
import torch

import fastguide as fg
from benchmarks import peers
from benchmarks.measure import DEVICE
from fastguide.step.linear import Mix, linear_step
from tests.reference import diffusers_guider, latents, random_schedule

OMEGA = 3.5
SIGMAS = torch.linspace(1, 0, 29)
thorough = pytest.mark.thorough
SHAPES = [
    pytest.param((1, 16, 128, 128), id="sd3"),
    pytest.param((1, 4, 64, 64), id="sd15", marks=thorough),
    pytest.param((1, 16, 21, 90, 160), id="wan", marks=thorough),
    pytest.param((128, 16, 64, 64), id="paper-batch", marks=thorough),
    pytest.param((9, 16, 21, 90, 160), id="wan-batch", marks=pytest.mark.skipif(DEVICE == "cpu", reason="slow peers")),
    pytest.param((3, 5, 97, 101), id="odd", marks=thorough),
    pytest.param((7, 3, 1111, 1111), id="odd-large", marks=thorough),
]
DTYPES = [pytest.param(torch.bfloat16, id="bf16"), pytest.param(torch.float32, id="fp32", marks=thorough)]
RULES = {"rescale": fg.Rescale(0.7), "zero-star": fg.ZeroStar(), "apg": fg.APG(eta=0.5)}
FORMULAS = {
    "plain": peers.plain,
    "statistics": peers.with_stats,
    "rescale": peers.rescale,
    "zero-star": peers.zero_star,
    "apg": peers.apg,
}
OURS = ["fastguide"] + (["fastguide, device times"] if DEVICE == "cuda" else [])
# Each work's least traffic in latents, and its peers.
WORKS = {
    "plain": (4, ["diffusers", "eager", "compiled"]),
    "statistics": (4, ["eager", "eager, in place", "compiled"]),
    "learned": (7, ["eager", "compiled"]),
    "forecast": (9, ["compiled"]),
    **{name: (6, ["diffusers", "compiled"]) for name in RULES},
}
ROWS = [(work, candidate) for work, (_, others) in WORKS.items() for candidate in [*OURS, *others, "copy"]]
ROWS = [row for row in ROWS if row != ("forecast", "fastguide, device times")]  # a plan's weights are on the host
MIXES, FORECASTS = torch.randn(len(SIGMAS), 11, generator=torch.Generator().manual_seed(0)).split([6, 5], 1)


def history_of(operands):
    return [operands[k % 3].roll(k + 1) for k in range(4)], torch.empty_like(operands[0])


def our_forecast(operands, backend):
    (history, keep), forecasts = history_of(operands), FORECASTS.tolist()
    mixes = [Mix(state, velocity, tuple(rest)) for state, velocity, *rest in MIXES.tolist()]
    return lambda i: linear_step(
        *operands,
        omega=OMEGA,
        s=0.0,
        t=1.0,
        mix=mixes[i],
        history=history,
        keep=keep,
        forecast=forecasts[i],
        backend=backend,
    )


def compiled_forecast(operands):
    torch.compiler.reset()
    peer, memory = torch.compile(peers.checked_forecast, fullgraph=True, dynamic=False), history_of(operands)
    weights = [[row.to(DEVICE, copy=True) for row in rows] for rows in zip(MIXES, FORECASTS, strict=True)]
    return lambda i: peer(*operands, OMEGA, *memory, *weights[i])


def ours(work, operands, bound, sigmas, backend="auto"):
    if work == "forecast":
        return our_forecast(operands, backend)
    omega, rule, with_stats = bound if work == "learned" else OMEGA, RULES.get(work), work == "statistics"
    x, cond, uncond = operands
    return lambda i: fg.guided_euler_step(
        x,
        cond,
        uncond,
        omega=omega,
        sigma=sigmas[i],
        sigma_next=sigmas[i + 1],
        rule=rule,
        return_stats=with_stats,
        backend=backend,
    )


def stock(work, operands):
    """A pipeline's CFG line or guider, and its scheduler's step."""
    scheduler = pytest.importorskip("diffusers").FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(sigmas=SIGMAS[:-1].tolist(), device=DEVICE)
    x, cond, uncond = operands
    guider, timesteps = work in RULES and diffusers_guider(RULES[work], OMEGA), scheduler.timesteps.unbind()

    def step(i):
        scheduler._step_index = i
        velocity = guider.forward(cond, uncond).pred if guider else uncond + (OMEGA + 1) * (cond - uncond)
        return scheduler.step(velocity, timesteps[i], x, return_dict=False)[0]

    return step


def make_step(work, candidate, operands, bound):
    on_device = SIGMAS.to(DEVICE).unbind()
    if candidate in OURS:
        return ours(work, operands, bound, on_device if "device" in candidate else SIGMAS.tolist())
    if candidate == "diffusers":
        return stock(work, operands)
    if work == "forecast":
        return compiled_forecast(operands)
    number = OMEGA
    if work == "learned":
        peer, number = peers.Learned(bound.schedule, bound.condition), math.log(operands[0][0].numel())
    else:
        peer = peers.with_stats_in_place if "place" in candidate else FORMULAS[work]
    if candidate == "compiled":
        torch.compiler.reset()
        peer, on_device = torch.compile(peer, fullgraph=True, dynamic=False), [v.clone() for v in on_device]
    return lambda i: peer(*operands, number, on_device[i], on_device[i + 1])


def check(actual, expected, dtype):
    """Peers round after every operation, so the bound is a few roundings. A step left unguided is far outside it."""
    if isinstance(expected, tuple):
        sums = expected[1].shape[1] == 2  # of a forecast's check, where the statistics are logs
        torch.testing.assert_close(actual[1], expected[1], atol=0 if sums else 1e-2, rtol=1e-2 if sums else 0)
        actual, expected = actual[0], expected[0]
    assert (actual - expected).norm() <= (1e-5 if dtype == torch.float32 else 5e-3) * expected.norm()


@pytest.fixture(scope="module", params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture(scope="module", params=DTYPES)
def operands(request, shape):
    torch.manual_seed(0)
    return latents(shape, request.param)


@pytest.mark.parametrize(("work", "candidate"), ROWS)
def test_step(operands, work, candidate, measure):
    x = operands[0]
    moved = WORKS[work][0] * x.nbytes
    if candidate == "copy":
        source, target = torch.ones(2, moved // 2, dtype=torch.uint8, device=DEVICE)

        def step(i):
            return target.copy_(source)
    else:
        bound = random_schedule(768).bind(torch.randn(len(x), 768, device=DEVICE))
        step = make_step(work, candidate, operands, bound)
        check(step(3), ours(work, [v.float() for v in operands], bound, SIGMAS.tolist(), "torch")(3), x.dtype)

    steps = itertools.cycle(range(len(SIGMAS) - 1))
    small = x.numel() <= 2_000_000
    slow = DEVICE == "cpu" and not small and candidate.startswith(("eager", "diffusers"))
    measure(
        lambda: step(next(steps)),
        work=work,
        case=f"{'x'.join(map(str, x.shape))} {str(x.dtype).removeprefix('torch.')}",
        candidate=candidate,
        calls=100 if DEVICE == "cuda" else 20 if small else 1,
        rounds=3 if slow else 15,
        moved=moved,
        replay=True,
    )
