"""A learned window on runs that it was not trained for: python -m benchmarks.windows [TESTBED] [--models DIR]

Image-to-image starts from a held-out picture of a random class, so accuracy shows how far guidance steers it.
"""

import argparse
import contextlib
import itertools
from pathlib import Path
from unittest import mock

import torch

import fastguide as fg
from benchmarks.frontier.testbeds import CLASS_CONDITIONAL, load_testbed
from fastguide.evaluation.frechet import frechet_distance, moments
from fastguide.sampling.grid import Grid, shifted, time_grid
from fastguide_kernels.reference import network

SHIFT, STEPS, COUNT, TRAINING_STEPS = 3.0, 20, 2000, 200


def learn(testbed, window, pinned):
    """These testbeds learn late windows. A pinned one stays in the middle, where a late run misses it."""
    overlap = network._overlap

    def ungated(architecture, weights, *args):
        return overlap(architecture, weights | {"gate": 0 * weights["gate"]}, *args)

    with mock.patch.object(network, "_overlap", ungated if pinned else overlap):
        return testbed.learn(objective="rollout", shift=SHIFT, window=window, steps=TRAINING_STEPS, progress=False)


def judge(testbed, omega, times, patch=None):
    pixels, cond = testbed.held_out
    rows = torch.arange(COUNT) % len(cond)
    start = testbed.noise(COUNT).lerp(pixels[rows[torch.randperm(COUNT, generator=torch.manual_seed(0))]], times[0])
    with patch or contextlib.nullcontext():
        images = fg.sample(testbed.flow, start, cond[rows], negative=testbed.negative, omega=omega, steps=times)
    ours, real = testbed.judge.features(images), testbed.judge.features(pixels[:3000])
    accuracy = (testbed.judge.head(ours).argmax(1) == cond[rows].argmax(1)).float().mean()
    return f"{accuracy:.1%}, {frechet_distance(moments(ours), moments(real)):.2f}"


def left_in_place():
    return mock.patch("fastguide.sampling.guidance.kept_inside", lambda omega, start: omega)


def following_the_shift(shift):
    """The alternative: the window keeps its share of the steps, and not its noise levels."""
    spans = Grid.forward_spans

    def moved(grid):
        return [tuple(min(1.0, shifted(time, SHIFT / shift)) for time in span) for span in spans(grid)]

    return mock.patch.object(Grid, "forward_spans", moved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("testbed", nargs="?", default="fashion-mlp", choices=CLASS_CONDITIONAL)
    parser.add_argument("--models", type=Path, default=Path("runs/models"))
    arguments = parser.parse_args()
    testbed = load_testbed(arguments.testbed, arguments.models)
    schedules = {"learned": learn(testbed, 0.43, pinned=False), "pinned": learn(testbed, 0.3, pinned=True)}
    print("Each entry is the judge's accuracy and Frechet distance.")
    grid = list(itertools.pairwise(time_grid(STEPS, SHIFT)))
    for name, schedule in schedules.items():
        inside = schedule.bind(testbed.held_out.cond).gates(grid).any(1).nonzero()
        print(f"The {name} windows lie in steps {inside.min()} to {inside.max()} of {STEPS}.")
    for strength in (0.3, 0.6):
        times = time_grid(STEPS, SHIFT)[STEPS - round(STEPS * strength) :]
        print(f"strength {strength}:", *(f"omega {w}: {judge(testbed, w, times)};" for w in (0, 1, 2)))
        for name, schedule in schedules.items():
            ours, left = judge(testbed, schedule, times), judge(testbed, schedule, times, left_in_place())
            print(f"  {name} window: slid {ours}; left in place {left}")
    for shift in (1.0, SHIFT, 5.0, 9.0):
        times, schedule = time_grid(STEPS, shift), schedules["learned"]
        ours, moved = judge(testbed, schedule, times), judge(testbed, schedule, times, following_the_shift(shift))
        print(f"shift {shift}: same noise levels {ours}; same steps {moved}")


if __name__ == "__main__":
    main()
