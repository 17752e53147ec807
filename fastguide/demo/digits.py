"""The whole method on scikit-learn's digits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastguide.demo.models import MlpFlow
from fastguide.demo.testbed import Assessment, CountedRows, Testbed, load_digits
from fastguide.evaluation.closeness import psnr
from fastguide.evaluation.plots import plot_grid, plot_omega
from fastguide.plans.plan import Plan
from fastguide.sampling.euler import sample
from fastguide.sampling.grid import time_grid
from fastguide.schedules import ClampLinear, Constant, DialSchedule, Interval, Provenance, Schedule

STEPS = 32
BACKBONE = {"class": "fastguide digits demo"}


def digits_testbed(seed: int = 0, flow_steps: int = 1500, classifier_steps: int = 300) -> Testbed:
    torch.manual_seed(seed)
    data, held_out = load_digits(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    return Testbed.build(data, held_out, MlpFlow((1, 8, 8), 10), flow_steps, classifier_steps)


def run_demo(testbed: Testbed, out: Path, samples: int = 3000, **training: Any) -> dict[str, Assessment]:
    """Learns a schedule, writes it and two pictures to `out`, and judges it beside the hand-set ones."""
    learned = testbed.learn(provenance=Provenance(BACKBONE), **training)
    learned.save(out)
    schedules: dict[str, Schedule] = {
        "unguided": Constant(0),
        "constant 0.5": Constant(0.5),
        "constant 2": Constant(2),
        "interval 2 on [0.3, 0.7]": Interval(2, 0.3, 0.7),
        "clamp-linear 1": ClampLinear(1, 0),
        "learned": learned,
    }
    if isinstance(learned, DialSchedule):
        schedules |= {f"learned, strength {k}": learned.at_strength(k) for k in (0, 0.2, 1)}

    cond = torch.eye(10).to(testbed.negative).repeat(32, 1)
    noise, digits = testbed.noise(len(cond)), [str(digit) for digit in range(10)]
    runs = {
        name: sample(testbed.flow, noise, cond, negative=testbed.negative, omega=omega, steps=STEPS, return_omega=True)
        for name, omega in schedules.items()
    }
    plot_grid({name: images[:10] / 2 + 0.5 for name, (images, _) in runs.items()}, digits, out / "samples.png")
    curves = {digit: runs["learned"][1][:, i::10] for i, digit in enumerate(digits)}
    plot_omega(time_grid(STEPS)[:-1], curves, out / "omega.png")
    return {name: testbed.assess(omega, samples, steps=STEPS) for name, omega in schedules.items()}


def show_plan(testbed: Testbed, out: Path) -> dict[str, tuple[float, float]]:
    """Calibrates a plan on 16 samples. Returns its PSNR and share of the passes on others, beside fewer steps."""
    cond = torch.eye(10).to(testbed.negative).repeat(12, 1)
    noise, plan = testbed.noise(len(cond)), Plan()

    def run(rows: slice, steps: int = STEPS, **plans: Any) -> tuple[Tensor, int]:
        counted = CountedRows(testbed.flow)
        x = sample(counted, noise[rows], cond[rows], negative=testbed.negative, omega=2.0, steps=steps, **plans)
        return x / 2 + 0.5, counted.rows

    run(slice(16), calibrate=plan)
    plan.save(out)
    unseen = slice(20, None)
    runs = {f"{STEPS} steps": (stock := run(unseen))}
    for speed in (2, 4):
        runs[f"plan at speed {speed}"] = run(unseen, plan=plan.at_speed(speed))
        runs[f"{STEPS // speed} steps"] = run(unseen, steps=STEPS // speed)
    plot_grid({name: images[:10] for name, (images, _) in runs.items()}, list("0123456789"), out / "plan.png")
    return {name: (psnr(images, stock[0]), rows / stock[1]) for name, (images, rows) in list(runs.items())[1:]}
