"""How close a plan and its peers come to the stock picture, and what a plan costs: `python -m benchmarks.plans`.

It trains the backbones that it does not find, measures, and rewrites docs/results/plans.md and its plot.
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.plans import measure
from benchmarks.plans.backbones import BACKBONES
from benchmarks.plans.report import RESULTS, publish
from benchmarks.report import ROOT

PARTS = {"fidelity": measure.fidelity, "other-calls": measure.other_calls, "timing": measure.timing}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backbones", nargs="*", default=list(BACKBONES))
parser.add_argument("--parts", nargs="*", default=list(PARTS), choices=PARTS)
parser.add_argument("--models", type=Path, default=ROOT / "runs/frontier", help="where the backbones are kept")
arguments = parser.parse_args()
torch.set_grad_enabled(False)
for name in arguments.backbones:
    with torch.enable_grad():
        backbone = BACKBONES[name](arguments.models)
    for part in arguments.parts:
        if part == "timing" and backbone.pipe is None:
            continue
        rows = [print(name, row, flush=True) or row for row in PARTS[part](backbone)]
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        results.setdefault(part, {})[name] = rows
        RESULTS.write_text(json.dumps(results).replace("}, {", "},\n{") + "\n")
publish()
