"""Alignment against distance to the data for every kind of schedule: `python -m benchmarks.frontier`.

Each testbed has one backbone, a reward classifier, and a judge of another architecture that training never sees.
Points are kept in benchmarks/results/frontier as they are measured, so the command resumes. Delete a file to redo it.
"""

import argparse
import functools
import itertools
import json
import math
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from benchmarks.measure import DEVICE
from fastguide.demo.fashion import DEBIAN_FOLDER, load_fashion
from fastguide.demo.models import ConvFlow, MlpFlow, plain_classifier, residual_classifier
from fastguide.demo.testbed import Testbed, load_digits
from fastguide.evaluation.plots import plot_trade_off
from fastguide.files import write_atomically
from fastguide.schedules.notation import parse_schedule

ROOT = Path(__file__).parents[1]
POINTS = ROOT / "benchmarks/results/frontier"
STEPS, SAMPLES = 16, 3000
SEEDS = (0, 1, 2)
STRENGTHS = (0, 0.2, 0.4, 0.6, 0.8, 1)
REWARD_WEIGHTS = (0.05, 0.25, 1.5)  # the paper's objectives have no dial, so each seed takes one of these
# A backbone, and the steps that it and the classifiers train for.
TESTBEDS = {
    "digits": (MlpFlow, 1500, 300),
    "fashion-mlp": (MlpFlow, 5000, 1000),
    "fashion-conv": (ConvFlow, 2000, 1000),
}
GRIDS = [(8, 1), (32, 1), (128, 1), (32, 3)]
# Late intervals do best, so they get the finer sweep of weights.
PLACES = {
    **dict.fromkeys([(0, 0.3), (0, 0.6), (0.1, 0.4), (0.2, 0.6), (0.2, 1)], (0.75, 2, 5)),
    **dict.fromkeys([(0.4, 0.7), (0.4, 1), (0.5, 0.9), (0.6, 1)], (0.75, 1.25, 2, 3.2, 5, 8)),
}
HEURISTICS = {
    "constant": [f"constant:{w}" for w in (0, 0.25, 0.5, 1, 2, 4, 6.5)],
    "clamp-linear": [f"clamp-linear:{w},0" for w in (0.25, 0.5, 1, 2, 4)],
    **{f"interval {a}-{b}": [f"interval:{w},{a},{b}" for w in weights] for (a, b), weights in PLACES.items()},
}


def load_testbed(name, folder):
    """Trains the testbed, or reads it from `folder`."""
    torch.manual_seed(0)
    device, (backbone, *steps) = torch.device(DEVICE), TESTBEDS[name]
    data, held_out = load_digits(device) if name == "digits" else load_fashion(DEBIAN_FOLDER, device)
    shape, path = tuple(data.pixels.shape[1:]), folder / f"{name}.safetensors"
    if not path.exists():
        built = Testbed.build(data, held_out, backbone(shape, 10), *steps)
        write_atomically(
            path, safetensors.torch.save(torch.nn.ModuleList([built.flow, built.reward, built.judge]).state_dict())
        )
    models = torch.nn.ModuleList(make(shape, 10) for make in (backbone, plain_classifier, residual_classifier))
    models.load_state_dict(safetensors.torch.load_file(path))
    return Testbed(data, held_out, *models.to(device).eval().requires_grad_(False))


def jobs(name, testbed):
    """(curve, key, a function that gives the schedule, how to sample with it)"""
    learn = functools.cache(functools.partial(testbed.learn, progress=False))

    def dial(seed, k):
        return lambda: learn(objective="rollout", seed=seed).at_strength(k)

    for curve, notations in HEURISTICS.items():
        yield from ((curve, text, functools.partial(parse_schedule, text), {}) for text in notations)
    for seed, k in itertools.product(SEEDS, STRENGTHS):
        yield f"rollout, seed {seed}", f"strength {k}", dial(seed, k), {}
    for steps, shift in GRIDS if name == "fashion-mlp" else ():
        for curve, schedule in {"grids: rollout 0.5": dial(0, 0.5), "grids: constant 1": lambda: 1.0}.items():
            yield curve, f"{steps} steps, shift {shift}", schedule, {"steps": steps, "shift": shift}
    for (seed, eta), objective in itertools.product(
        zip(SEEDS, REWARD_WEIGHTS, strict=True), ("gan", "mmd-sc", "mmd-mc")
    ):
        yield objective, f"eta {eta}", functools.partial(learn, objective=objective, seed=seed, reward_weight=eta), {}


def read_points(name):
    path = POINTS / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def measure(name, folder, only):
    testbed, done = load_testbed(name, folder), {(point["curve"], point["key"]) for point in read_points(name)}
    POINTS.mkdir(parents=True, exist_ok=True)
    for curve, key, schedule, options in jobs(name, testbed):
        if (curve, key) not in done and curve.startswith(only):
            verdict = testbed.assess(schedule(), SAMPLES, **{"steps": STEPS} | options)._asdict()
            line = json.dumps(
                {"curve": curve, "key": key} | {field: round(value, 4) for field, value in verdict.items()}
            )
            print(name, line, flush=True)
            with (POINTS / f"{name}.jsonl").open("a") as file:
                print(line, file=file)


def curves_of(name):
    """{curve: [(accuracy, distance)]}. Every sweep starts at the unguided point, which is its weight zero."""
    curves, points = {}, read_points(name)
    order = {text: place for notations in HEURISTICS.values() for place, text in enumerate(notations)}
    for point in sorted(points, key=lambda point: order.get(point["key"], 0)):
        swept = point["curve"] in HEURISTICS and point["curve"] != "constant"
        start = [(points[0]["accuracy"], points[0]["distance"])] if swept else []
        curves.setdefault(point["curve"], start).append((point["accuracy"], point["distance"]))
    return curves


def least_distance(curves, accuracy):
    """The least distance with which any of the curves reaches `accuracy`, interpolating along each."""
    reached = [distance for curve in curves for a, distance in curve if a >= accuracy]
    for low, high in (sorted(pair) for curve in curves for pair in itertools.pairwise(curve)):
        if low[0] < accuracy < high[0]:
            reached.append(math.exp(np.interp(accuracy, (low[0], high[0]), np.log([low[1], high[1]]))))
    return min(reached, default=math.nan)


def levels(curves):
    """Accuracies 50%, 75% and 90% of the way from no guidance to the best that a heuristic gets."""
    unguided, best = curves["constant"][0][0], max(a for curve in HEURISTICS for a, _ in curves.get(curve, ()))
    return [unguided + share * (best - unguided) for share in (0.5, 0.75, 0.9)]


def publish():
    lines = [
        "# Results: alignment against distance\n",
        "Written by `python -m benchmarks.frontier`. [The method](../method.md#the-evidence).\n",
        "Each cell is the least Frechet distance, in the judge's features, at which a method reaches the accuracy. "
        "Lower is better, and a dash means that no run of it got there. Rollout has one figure for each seed.\n",
        "![The frontier](frontier.png)\n",
        "| testbed | accuracy | constant | best heuristic | gan | mmd-sc | mmd-mc | rollout | heuristic / rollout |",
        "|---" * 9 + "|",
    ]
    panels = {}
    for name in TESTBEDS:
        if not (curves := curves_of(name)):
            continue
        heuristics = [curves[curve] for curve in HEURISTICS if curve in curves]
        dials = [points for curve, points in curves.items() if curve.startswith("rollout")]
        for accuracy in levels(curves):
            groups = [[curves["constant"]], heuristics, *([curves.get(o, [])] for o in ("gan", "mmd-sc", "mmd-mc"))]
            others = [least_distance(group, accuracy) for group in groups]
            ours = [least_distance([dial], accuracy) for dial in dials]
            cells = [
                *(f"{v:.3g}" for v in others),
                ", ".join(f"{v:.3g}" for v in ours),
                ", ".join(f"{others[1] / v:.2f}" for v in ours),
            ]
            lines.append(f"| {name} | {accuracy:.1%} | {' | '.join(cells).replace('nan', '-')} |")
        intervals = [curves[curve] for curve in curves if curve.startswith("interval")]
        reached = sorted(
            {accuracy for curve in intervals for accuracy, _ in curve if accuracy >= curves["constant"][0][0]}
        )
        shown = {curve: points for curve, points in curves.items() if not curve.startswith(("interval", "grids"))}
        panels[name] = shown | {
            "best interval": [(accuracy, least_distance(intervals, accuracy)) for accuracy in reached]
        }
    lines += ["\n## Backbone rows\n", "As a share of constant guidance's, averaged over the dial and the seeds.\n"]
    for name in TESTBEDS:
        if rows := [point["rows"] for point in read_points(name) if point["curve"].startswith("rollout")]:
            lines.append(f"- {name}: {np.mean(rows):.1%}")
    lines += ["\n## One schedule on other time grids\n", "On fashion-mlp, with seed 0.\n"]
    lines += ["| grid | schedule | accuracy | distance | rows |", "|---" * 5 + "|"]
    for point in read_points("fashion-mlp"):
        if point["curve"].startswith("grids"):
            cells = (
                point["key"],
                point["curve"].removeprefix("grids: "),
                f"{point['accuracy']:.1%}",
                f"{point['distance']:.2f}",
                f"{point['rows']:.0%}",
            )
            lines.append(f"| {' | '.join(cells)} |")
    write_atomically(ROOT / "docs/results/frontier.md", "\n".join(lines) + "\n")
    plot_trade_off(panels, "the judge's accuracy", "Frechet distance", ROOT / "docs/results/frontier.png", log=True)
    print("\n".join(lines[4:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("testbeds", nargs="*", default=list(TESTBEDS))
    parser.add_argument("--models", type=Path, default=ROOT / "runs/frontier", help="where the testbeds are kept")
    parser.add_argument("--only", nargs="*", default=[""], help="measure only the curves whose names start so")
    arguments = parser.parse_args()
    for testbed_name in arguments.testbeds:
        measure(testbed_name, arguments.models, tuple(arguments.only))
    publish()
