"""Whole sampling loops, on a backbone that costs almost nothing and on one that dominates."""

import pytest
import torch

import fastguide as fg
from benchmarks import peers
from benchmarks.measure import DEVICE
from fastguide.demo.models import MlpFlow
from tests.reference import random_schedule

STEPS = 28
BACKBONES = {
    "free backbone, 1x16x128x128": ((1, 16, 128, 128), lambda: lambda x, s, cond: x * (cond[:, :1, None, None] - 1)),
    "MLP backbone, 64x1x28x28": ((64, 1, 28, 28), lambda: MlpFlow((1, 28, 28), 12, width=1024).to(DEVICE)),
}


@torch.no_grad()
def plain_loop(velocity, x, cond, step):
    """The usual loop: both passes as one batch at every step."""
    sigmas, doubled = torch.linspace(1, 0, STEPS + 1, device=DEVICE), torch.cat([cond, torch.zeros_like(cond)])
    for i in range(STEPS):
        v_cond, v_uncond = (-velocity(torch.cat([x, x]), (1 - sigmas[i]).expand(len(doubled)), doubled)).chunk(2)
        x = step(x, v_cond, v_uncond, i / STEPS, sigmas[i], sigmas[i + 1])
    return x


@pytest.mark.parametrize("candidate", ["fastguide", "eager"])
@pytest.mark.parametrize("kind", ["constant", "interval", "learned"])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_sample(backbone, kind, candidate, measure):
    torch.manual_seed(0)
    shape, make = BACKBONES[backbone]
    velocity, noise, cond = make(), torch.randn(shape, device=DEVICE), torch.rand(shape[0], 12, device=DEVICE)
    omega = {"constant": fg.Constant(3), "interval": fg.Interval(3, 0.25, 0.74), "learned": random_schedule()}[kind]
    learned, log_size = kind == "learned" and peers.Learned(omega, cond), torch.tensor(noise[0].numel()).log().item()

    def step(x, v_cond, v_uncond, s, *sigmas):
        return (learned or peers.plain)(x, v_cond, v_uncond, log_size if learned else omega.weight(s), *sigmas)

    loops = {
        "fastguide": lambda: fg.sample(velocity, noise, cond, negative=0 * cond[0], omega=omega, steps=STEPS),
        "eager": lambda: plain_loop(velocity, noise, cond, step),
    }
    torch.testing.assert_close(loops["fastguide"](), loops["eager"](), atol=1e-3, rtol=1e-3)
    measure(loops[candidate], work=f"sample, {kind}", case=backbone, candidate=candidate, rounds=5)
