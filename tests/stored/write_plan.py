"""Writes the fixture of the current format of plans: `python -m tests.stored.write_plan`. It is never rewritten."""

from pathlib import Path

import torch

import fastguide as fg
from fastguide.plans.storage import FORMAT_VERSION

NOISE = torch.arange(512.0).square().sin().view(8, 64)  # which depends on no random generator


def run(**options):
    def velocity(x, s, cond):
        return (cond * (1 + 2 * s[:, None]) - x).tanh()

    return fg.sample(velocity, NOISE, NOISE.flip(1), negative=torch.zeros(64), **{"omega": 2.0, "steps": 8} | options)


if __name__ == "__main__":
    folder, plan = Path(__file__).with_name(f"plan-{FORMAT_VERSION}"), fg.Plan().at_speed(2)
    folder.mkdir()
    run(calibrate=plan)
    run(calibrate=plan, omega=0.0, steps=4)
    plan.save(folder)
