"""Alignment against distance to the data for every kind of schedule: `python -m benchmarks.frontier`.

Each testbed has one backbone, a reward classifier, and a judge of another architecture that training never sees.
Points are kept in benchmarks/results/frontier as they are measured, and replace those of an earlier run.
"""

import argparse
from pathlib import Path

from benchmarks.frontier.report import publish
from benchmarks.frontier.sweep import ROOT, forget, measure
from benchmarks.frontier.testbeds import NAMES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("testbeds", nargs="*", default=NAMES)
parser.add_argument("--models", type=Path, default=ROOT / "runs/frontier", help="where the testbeds are kept")
parser.add_argument("--only", nargs="*", default=[""], help="measure only the curves whose names start so")
parser.add_argument("--resume", action="store_true", help="keep the stored points, and measure only the missing")
arguments = parser.parse_args()
for name in () if arguments.resume else arguments.testbeds:  # all at once, so that a resumed run keeps no old point
    forget(name, tuple(arguments.only))
for name in arguments.testbeds:
    measure(name, arguments.models, tuple(arguments.only))
publish()
