"""The table and the plot of docs/results/frontier.md."""

import numpy as np
from scipy import stats

from benchmarks.frontier.sweep import ROOT, heuristics, read_points
from benchmarks.frontier.testbeds import CLASS_CONDITIONAL, NAMES, PIPELINES
from benchmarks.report import table
from fastguide.evaluation.frontier import least_distance
from fastguide.evaluation.plots import plot_trade_off
from fastguide.runtime.files import write_atomically

# Each panel's testbed, and the field of its points that is the distance.
JUDGES = {"DINOv2": "distance", "ResNet": "classifier_distance"}
PANELS = {name: (name, "distance") for name in CLASS_CONDITIONAL}
PANELS |= {f"{name}, {judge}": (name, field) for name in PIPELINES for judge, field in JUDGES.items()}


def curves_of(name, field="distance"):
    """{curve: [(accuracy, distance)]}. Every sweep starts at the unguided point, which is its weight zero."""
    curves, points = {}, read_points(name)
    order = {text: place for notations in heuristics(name).values() for place, text in enumerate(notations)}
    for point in sorted(points, key=lambda point: order.get(point["key"], len(order))):
        swept = point["curve"] in heuristics(name) and point["curve"] != "constant"
        start = [(points[0]["accuracy"], points[0][field])] if swept else []
        curves.setdefault(point["curve"], start).append((point["accuracy"], point[field]))
    return curves


def hand_set(name, field="distance"):
    return [points for curve, points in curves_of(name, field).items() if curve in heuristics(name)]


WAYS = (0.5, 0.75, 0.9)


def levels(name):
    """Accuracies 50%, 75% and 90% of the way from no guidance to the best that a heuristic gets."""
    unguided, best = hand_set(name)[0][0][0], max(a for curve in hand_set(name) for a, _ in curve)
    return [unguided + share * (best - unguided) for share in WAYS]


def typical(leads):
    """From {testbed: [each judge's and seed's lead, for each of the `levels`]}. Only testbeds count as independent."""
    rows = []
    for way, by_testbed in zip(WAYS, zip(*leads.values(), strict=True), strict=True):
        logs, every = [np.log(each).mean() for each in by_testbed], np.concatenate(by_testbed)
        low, high = np.exp(stats.t.interval(0.95, len(logs) - 1, np.mean(logs), stats.sem(logs)))
        figures = f"**{np.exp(np.mean(logs)):.2f}x**", f"{low:.2f} to {high:.2f}", f"{every.min():.2f}x"
        rows.append([f"{way:.0%}", *figures, f"{(every < 1).sum()} of {len(every)}"])
    header = ["share of guidance's gain in accuracy", "typical lead", "95% interval", "worst run", "runs that lose"]
    return [
        "\n## The typical lead\n",
        f"The best heuristic's distance over ours: the geometric mean over the {len(leads)} testbeds, each averaged "
        "over its seeds and judges. The interval is over the testbeds.\n",
        *table(header, rows),
    ]


def strengths():
    yield "\n## Every strength on the pipelines\n"
    yield "In brackets is the best heuristic's distance at the same accuracy over ours, so above 1 rollout wins.\n"
    yield f"| testbed | run | strength | accuracy | {' | '.join(JUDGES)} |\n" + "|---" * 6 + "|"
    for name in PIPELINES:
        for point in (point for point in read_points(name) if point["curve"].startswith("rollout")):
            cells = [
                name,
                point["curve"].removeprefix("rollout, "),
                point["key"].split()[1],
                f"{point['accuracy']:.1%}",
            ]
            for field in JUDGES.values():
                best = least_distance(hand_set(name, field), point["accuracy"])
                cells.append(
                    f"{point[field]:.3g} ({best / point[field]:.2f})".replace("nan", "no heuristic gets there")
                )
            yield f"| {' | '.join(cells)} |"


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
    panels, leads = {}, {}
    for name, source in PANELS.items():
        if not (curves := curves_of(*source)):
            continue
        rivals = hand_set(*source)
        dials = [points for curve, points in curves.items() if curve.startswith("rollout")]
        for level, accuracy in enumerate(levels(source[0])):
            groups = [[curves["constant"]], rivals, *([curves.get(o, [])] for o in ("gan", "mmd-sc", "mmd-mc"))]
            others = [least_distance(group, accuracy) for group in groups]
            ours = [least_distance([dial], accuracy) for dial in dials]
            leads.setdefault(source[0], [[] for _ in WAYS])[level] += [others[1] / v for v in ours]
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
    lines += [*typical(leads), *strengths()]
    lines += ["\n## Model passes\n", "As a share of constant guidance's, averaged over the strengths and the seeds.\n"]
    for name in NAMES:
        if rows := [point["rows"] for point in read_points(name) if point["curve"].startswith("rollout")]:
            lines.append(f"- {name}: {np.mean(rows):.1%}")
    lines += ["\n## One schedule on other time grids\n", "On fashion-mlp, with seed 0.\n"]
    lines += ["| grid | schedule | accuracy | distance | passes |", "|---" * 5 + "|"]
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
