"""The table and the plot of docs/results/frontier.md."""

import itertools
import math

import numpy as np

from benchmarks.frontier.sweep import HEURISTICS, ROOT, WITHOUT_CLIP, read_points
from benchmarks.frontier.testbeds import CLASS_CONDITIONAL, NAMES, TEXT_TO_IMAGE
from fastguide.evaluation.plots import plot_trade_off
from fastguide.runtime.files import write_atomically

# Each panel's testbed, and the field of its points that is the distance.
PANELS = {name: (name, "distance") for name in CLASS_CONDITIONAL} | {
    "text-to-image, DINOv2": (TEXT_TO_IMAGE, "distance"),
    "text-to-image, classifier": (TEXT_TO_IMAGE, "classifier_distance"),
}


def curves_of(name, field="distance"):
    """{curve: [(accuracy, distance)]}. Every sweep starts at the unguided point, which is its weight zero."""
    curves, points = {}, read_points(name)
    order = {text: place for notations in HEURISTICS.values() for place, text in enumerate(notations)}
    for point in sorted(points, key=lambda point: order.get(point["key"], len(order))):
        swept = point["curve"] in HEURISTICS and point["curve"] != "constant"
        start = [(points[0]["accuracy"], points[0][field])] if swept else []
        curves.setdefault(point["curve"], start).append((point["accuracy"], point[field]))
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
        "Lower is better, and a dash means that no run of it got there. Rollout has one figure for each seed. On "
        "text-to-image its first figure is with CLIP, and its second with a classifier as the reward and features.\n",
        "![The frontier](frontier.png)\n",
        "| testbed | accuracy | constant | best heuristic | gan | mmd-sc | mmd-mc | rollout | heuristic / rollout |",
        "|---" * 9 + "|",
    ]
    panels = {}
    for name, source in PANELS.items():
        if not (curves := curves_of(*source)):
            continue
        heuristics = [curves[curve] for curve in HEURISTICS if curve in curves]
        dials = [points for curve, points in curves.items() if curve.startswith(("rollout", WITHOUT_CLIP))]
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
    for name in NAMES:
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
