"""A comparison as Markdown, CSV, JSON and two pictures."""

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastguide.evaluation.catalogue import METRICS
from fastguide.evaluation.estimates import Estimate
from fastguide.evaluation.plots import plot_grid, plot_trade_off
from fastguide.runtime.files import write_atomically
from fastguide.runtime.outputs import own_files
from fastguide.workflows.comparison import Row

REPORT_FILES = ("results.csv", "results.md", "results.json", "grid.png", "trade-off.png")


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _spreadsheet_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a cell as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _shown(estimate: Estimate, sign: str = "") -> str:
    digits = 4 if abs(estimate.value) < 1 and not estimate.margin() > 0.1 else 2
    return f"{estimate.value:{sign}.{digits}f} ± {estimate.margin():.{digits}f}"


def markdown(rows: Sequence[Row], baseline: Row, remarks: Sequence[str] = ()) -> str:
    names = list(baseline.estimates)
    heads = [f"{name} {'↓' if METRICS[name].frechet else '↑'}" for name in names]
    table = [["schedule", *(cell for head in heads for cell in (head, "difference")), "passes", "seconds"]]
    table.append(["---"] * len(table[0]))
    for row in rows:
        cells = [_markdown_text(row.name)]
        for name, estimate in row.estimates.items():
            cells += [
                _shown(estimate),
                "" if row is baseline else _shown(estimate.minus(baseline.estimates[name]), "+"),
            ]
        table.append([*cells, f"{row.passes:.1f}", f"{row.seconds:.3f}"])
    note = f"Intervals are 95%. Differences are paired, from {_markdown_text(baseline.name)}."
    note += " Costs are per image, without text encoding."
    note += "".join(f" {_markdown_text(remark)}" for remark in remarks)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in table) + f"\n{note}\n"


def record(row: Row, baseline: Row) -> dict[str, Any]:
    figures: dict[str, float] = {}
    for name, estimate in row.estimates.items():
        difference = estimate.minus(baseline.estimates[name])
        figures |= {name: estimate.value, f"{name}_ci95": estimate.margin()}
        figures |= {f"{name}_difference": difference.value, f"{name}_difference_ci95": difference.margin()}
    known = {name: None if math.isnan(value) else value for name, value in figures.items()}
    return {"schedule": row.name, **known, "passes": row.passes, "seconds": row.seconds}


def _write_tables(rows: Sequence[Row], baseline: Row, facts: dict[str, Any], out: Path) -> None:
    records = [record(row, baseline) for row in rows]
    sheet = csv.DictWriter(text := io.StringIO(), list(records[0]))
    sheet.writeheader()
    sheet.writerows(each | {"schedule": _spreadsheet_text(each["schedule"])} for each in records)
    write_atomically(out / "results.csv", text.getvalue())
    write_atomically(out / "results.md", markdown(rows, baseline, facts["remarks"]))
    everything = facts | {"baseline": baseline.name, "rows": records}
    write_atomically(out / "results.json", json.dumps(everything, indent=2, default=str) + "\n")


def _write_trade_off(rows: Sequence[Row], path: Path) -> None:
    """It takes a metric for each axis. Without them, an earlier run's picture must not stay beside the new tables."""
    alignment = next((name for name in METRICS if name in rows[0].estimates and METRICS[name].captions), None)
    fidelity = next((name for name in rows[0].estimates if METRICS[name].frechet), None)
    if not (alignment and fidelity):
        path.unlink(missing_ok=True)
        return
    pairs = {row.name: (row.estimates[alignment], row.estimates[fidelity]) for row in rows}
    points = {name: [(x.value, y.value, x.margin(), y.margin())] for name, (x, y) in pairs.items()}
    axes = f"{alignment} (higher is better)", f"{fidelity} (lower is better)"
    plot_trade_off({"with 95% intervals": points}, *axes, path)


def write_report(rows: Sequence[Row], baseline: Row, prompts: Sequence[str], facts: dict[str, Any], out: Path) -> None:
    with own_files(out, REPORT_FILES):
        _write_tables(rows, baseline, facts, out)
        _write_trade_off(rows, out / "trade-off.png")
        plot_grid({row.name: row.shown / 255 for row in rows}, prompts, out / "grid.png")
