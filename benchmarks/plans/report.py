"""docs/results/plans.md and its plot, from the kept results."""

import json

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.plans.measure import SPEEDS

RESULTS = report.RESULTS / "plans.json"
# A cache does not choose its share of the work, so it may go this far over a plan's.
LEEWAY = 1.1


def _best(rows, method, share):
    return max(
        (row["psnr"] for row in rows if row["method"] == method and row["share"] <= LEEWAY * share), default=None
    )


def _fidelity(rows):
    methods = list(dict.fromkeys(row["method"] for row in rows))
    ours, lines = [row for row in rows if row["method"] == "plan"], []
    for speed, row in zip(SPEEDS, ours, strict=True):
        others = [_best(rows, method, row["share"]) for method in methods[1:]]
        lead = row["psnr"] - max(filter(None, others))
        cells = f"**{row['psnr']}**", *(value or "" for value in others), f"{lead:+.1f}", row["from 16"]
        lines.append([f"1/{speed}", *cells])
    return report.table(["passes", *methods, "lead", "plan from 16 pictures"], lines)


def _plot(fidelity):
    figure = Figure((3 + 2.6 * len(fidelity), 3.4), layout="constrained")
    lines = {}
    for axes, (name, rows) in zip(figure.subplots(1, len(fidelity), squeeze=False)[0], fidelity.items(), strict=True):
        for method in dict.fromkeys(row["method"] for row in rows):
            points = sorted(
                (row["share"], row["psnr"]) for row in rows if row["method"] == method and row["share"] < 0.6
            )
            best = [(share, value) for share, value in points if all(v <= value for s, v in points if s <= share)]
            style = {"color": f"C{[*lines, method].index(method)}", "linewidth": 3 if method == "plan" else 1}
            lines[method] = axes.plot([share for share, _ in best], [value for _, value in best], "o-", ms=3, **style)[
                0
            ]
        axes.set(title=name, xlabel="share of the model's work")
    figure.axes[0].set_ylabel("PSNR to the stock picture, dB")
    figure.legend(lines.values(), lines, loc="outside right upper", fontsize=8)
    figure.savefig(report.PAGES / "plans.png", dpi=100)


def publish():
    results = json.loads(RESULTS.read_text())
    lines = [
        "# Results: plans\n",
        "Written by `python -m benchmarks.plans`. [The method](../plans.md#how-it-was-measured). Figures are the "
        "PSNR to the stock picture in dB. The plan has learned from one picture. An empty cell is a cache "
        "that cannot skip so much.\n",
        "![Fidelity against work](plans.png)",
    ]
    for name, rows in results["fidelity"].items():
        lines += [f"\n## {name}\n", *_fidelity(rows)]
    _plot(results["fidelity"])

    if calls := results.get("other-calls"):
        lines += [
            "\n## Calls that the plan did not record\n",
            "At speed 3. A cell is the plan's PSNR and its share of the passes. In brackets are the PSNR of that share "
            "of the call's own steps, and of a plan calibrated on that very call.\n",
        ]
        cell = "**{psnr}** at {share:.0%} ({fewer steps}, {own plan})".format_map
        cells = {name: {row["call"]: cell(row) for row in rows} for name, rows in calls.items()}
        names = dict.fromkeys(call for column in cells.values() for call in column)
        lines += report.table(
            ["call", *cells], [[call, *(column.get(call, "") for column in cells.values())] for call in names]
        )
    for name, rows in results.get("timing", {}).items():
        fits, walls = ([row for row in rows if key in row] for key in ("fit seconds", "time"))
        lines += ["\n## Time\n", f"The {name}'s pipeline from embeddings to latents, as a share of the stock call's.\n"]
        lines += report.table(["batch", "speed", "passes", "wall time"], [row.values() for row in walls])
        lines += [
            "\nThe first call on a new grid also fits the plan to it.\n",
            *report.table(list(fits[0]), [r.values() for r in fits]),
        ]
    (report.PAGES / "plans.md").write_text("\n".join(lines) + "\n")
