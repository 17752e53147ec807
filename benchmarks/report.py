"""Keeps, publishes and compares runs of `pytest benchmarks --benchmark-json RUN`.

python -m benchmarks.report keep RUN      # stores it in benchmarks/results, and rewrites docs/results
python -m benchmarks.report compare RUN   # fails if a ratio to a peer has fallen since the kept run
"""

import argparse
import importlib.util
import json
import math
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = ROOT / "docs/results"
LARGE = 32 << 20  # bytes in a latent


def table(header, rows):
    return [f"| {' | '.join(map(str, line))} |" for line in (header, ["---"] * len(header), *rows)]


def read_run(path):
    run = json.loads(Path(path).read_text())
    rows = [
        {key: value for key, value in entry["extra_info"].items() if key != "calls" and value is not None}
        | {"wall_us": round(1e6 * entry["stats"]["median"] / entry["extra_info"]["calls"], 1)}
        for entry in run["benchmarks"]
    ]
    return {"machine": run["machine_info"]["fastguide"], "rows": rows}


def name_of(run):
    return re.sub(r"\W+", "-", run["machine"]["device"].lower()).strip("-")


def by_work(run):
    """{work: {case: {candidate: row}}}"""
    works = defaultdict(lambda: defaultdict(dict))
    for row in run["rows"]:
        works[row["work"]][row["case"]][row["candidate"]] = row
    return works


def speedups(run):
    """{(work, peer): {case: the peer's time over ours}}"""
    ratios = defaultdict(dict)
    for work, cases in by_work(run).items():
        for case, rows in cases.items():
            for peer in rows if "fastguide" in rows else ():
                if not peer.startswith("fastguide"):
                    ratios[work, peer][case] = rows[peer]["wall_us"] / rows["fastguide"]["wall_us"]
    return ratios


def regressions(kept, run, tolerance):
    """Compares geometric means over the cases that both runs have: single cases are too noisy to fail on."""
    before, shared, found = speedups(kept), False, []
    for (work, peer), now in speedups(run).items():
        if changes := [now[case] / old for case, old in before.get((work, peer), {}).items() if case in now]:
            shared, change = True, statistics.geometric_mean(changes)
            if change < 1 - tolerance:
                found.append(f"{work}: the ratio to {peer} fell by {1 - change:.0%}")
    return found if shared else ["the two runs have no rows in common"]


def cell(row, ours):
    if row is None:
        return ""
    time = f"{row['wall_us']:,.0f}" + (f" / {row['replay_us']:,.1f}" if "replay_us" in row else "")
    ratio = "" if row is ours or ours is None else f" (**{row['wall_us'] / ours['wall_us']:.2f}x**)"
    return f"{time}{ratio}, {row['peak_bytes'] / 2**20:.1f} MiB"


def _kind_of(case):
    """A step's dtype and range of sizes. From `LARGE` on, a CPU's result reuses memory, which those of peers do not."""
    if not (found := re.fullmatch(r"([\dx]+) (b?float(\d+))", case)):
        return []
    size = math.prod(map(int, found[1].split("x"))) * int(found[3]) // 8
    return [found[2], f"{'under' if size < LARGE else 'from'} {LARGE >> 20} MiB"]


def summary(run):
    """For each work, dtype and range of sizes, the speed-up over whichever peer is fastest in each case."""
    lines = ["## Against the fastest peer\n", "| work | geometric mean | worst case | best case |", "|---" * 4 + "|"]
    best = defaultdict(dict)
    for (work, peer), cases in speedups(run).items():
        for case, ratio in cases.items() if peer != "copy" else ():
            ratios = best[", ".join([work, *_kind_of(case)])]
            ratios[case] = min(ratio, ratios.get(case, ratio))
    for name, ratios in sorted(best.items(), key=lambda entry: "from" in entry[0]):
        figures = statistics.geometric_mean(ratios.values()), min(ratios.values()), max(ratios.values())
        lines.append(f"| {name} | {' | '.join(f'{figure:.2f}x' for figure in figures)} |")
    return lines


def page(run, plotted):
    versions = ", ".join(f"{name} {version}" for name, version in sorted(run["machine"].items()) if name != "device")
    lines = [
        f"# Results: {run['machine']['device']}\n",
        f"Written by `python -m benchmarks.report keep`, with {versions}. [The method](../benchmarks.md).\n",
        "A cell is microseconds a call (wall time, then graph replay on a GPU), its time over fastguide's, and its "
        "peak memory. Above 1x, fastguide is faster. GB/s is the work's least traffic over fastguide's wall time.\n",
        *[f"![Speed-ups]({name_of(run)}.png)\n"] * plotted,
        *summary(run),
    ]
    for work, cases in by_work(run).items():
        candidates = list(dict.fromkeys(name for rows in cases.values() for name in rows))
        streams = any("moved_bytes" in row for rows in cases.values() for row in rows.values())
        header = ["case", *candidates] + ["GB/s"] * streams
        lines += [f"\n## {work}\n", f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
        for case, rows in sorted(cases.items()):
            ours = rows.get("fastguide")
            cells = [case, *(cell(rows.get(name), ours) for name in candidates)]
            cells += [f"{ours['moved_bytes'] / ours['wall_us'] / 1e3:,.1f}"] if ours and streams else []
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(run, path):
    from matplotlib.figure import Figure

    ratios = {key: list(cases.values()) for key, cases in speedups(run).items() if key[1] != "copy"}
    figure = Figure((7.5, 1 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for place, values in enumerate(ratios.values()):
        axes.plot(values, [place] * len(values), "o", color="tab:blue", alpha=0.4)
        axes.plot(statistics.geometric_mean(values), place, "|", color="black", markersize=14)
    axes.set_yticks(range(len(ratios)), [f"{work} vs {peer}" for work, peer in ratios], fontsize=8)
    axes.axvline(1, color="grey")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="speed-up: each case, and the geometric mean", title=run["machine"]["device"])
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def keep(run):
    """Rows of the new run replace the kept ones of the same work and case, so a part can be rerun alone."""
    path = RESULTS / f"{name_of(run)}.json"
    if path.exists() and (kept := json.loads(path.read_text()))["machine"] == run["machine"]:
        fresh = {(row["work"], row["case"]) for row in run["rows"]}
        run = run | {"rows": [row for row in kept["rows"] if (row["work"], row["case"]) not in fresh] + run["rows"]}
    for folder in (RESULTS, PAGES):
        folder.mkdir(exist_ok=True)
    rows = ",\n".join(map(json.dumps, run["rows"]))
    path.write_text(f'{{"machine": {json.dumps(run["machine"])}, "rows": [\n{rows}\n]}}\n')
    plotted = importlib.util.find_spec("matplotlib") is not None
    (PAGES / f"{name_of(run)}.md").write_text(page(run, plotted))
    if plotted:
        plot(run, PAGES / f"{name_of(run)}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["keep", "compare"])
    parser.add_argument("run")
    parser.add_argument("--tolerance", type=float, default=0.2, help="the fall in a ratio that counts as noise")
    arguments = parser.parse_args()
    run = read_run(arguments.run)
    if arguments.action == "keep":
        return keep(run)
    if not (path := RESULTS / f"{name_of(run)}.json").exists():
        return f"no run is kept for {run['machine']['device']}: keep one first"
    return "\n".join(regressions(json.loads(path.read_text()), run, arguments.tolerance)) or print("no regression")


if __name__ == "__main__":
    sys.exit(main())
