"""Writes the fixture of the current format of plans: `python -m tests.stored.write_plan`. It is never rewritten."""

import itertools
from pathlib import Path

import torch

import fastguide as fg
from fastguide.plans.storage import FORMAT_VERSION

NOISE = torch.arange(512.0).square().sin().view(8, 64)  # which depends on no random generator


def run(**options):
    def velocity(x, s, cond):
        return (cond * (1 + 2 * s[:, None]) - x).tanh()

    return fg.sample(velocity, NOISE, NOISE.flip(1), negative=torch.zeros(64), **{"omega": 2.0, "steps": 8} | options)


def ancestral(model, x, sigmas):
    for index, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(index))
        x = (
            model(x, sigma).lerp(x, (following / sigma) ** 2)
            + following * (1 - (following / sigma) ** 2).sqrt() * noise
        )
    return x


def run_noisy(**options):
    sigmas = torch.tensor([4.0, 3.0, 2.2, 1.6, 1.1, 0.7, 0.4, 0.2, 0.0])
    sample = fg.guide_sampler(ancestral, **options)
    return sample(lambda x, sigma: (x / (1 + sigma**2)).tanh(), 4 * NOISE.view(2, 4, 8, 8), sigmas)


if __name__ == "__main__":
    folder, plan = Path(__file__).with_name(f"plan-{FORMAT_VERSION}"), fg.Plan().at_speed(2)
    folder.mkdir()
    run(calibrate=plan)
    run(calibrate=plan, omega=0.0, steps=4)
    run_noisy(calibrate=plan)
    plan.save(folder)
