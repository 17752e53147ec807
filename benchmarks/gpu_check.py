"""`make gpu-check`: the GPU's tests and benchmarks, with the machine's own Python. It installs nothing.

The stages run from the most telling to the least. Each one's figures are written to benchmarks/results and
docs/results as it ends, so a time-out loses only the stage that it cuts. Name stages to run only those.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from benchmarks import report

MODULES = [
    "torch",
    "triton",
    "numpy",
    "safetensors",
    "tqdm",
    "filelock",
    "hypothesis",
    "pytest",
    "xdist",
    "pytest_benchmark",
]
PACKAGES = {"xdist": "pytest-xdist"}
WORKERS = ["-n", str(min(8, os.cpu_count() or 1))]
GRAPHS = "tests/training/test_compile.py"
FIRST = "test_shapes or test_matches_float64 or test_any_combination"
# pytest's arguments. A stage whose first is under benchmarks/ gives figures.
STAGES = {
    "first launches": ["tests/step", "tests/kernels/test_network.py", "-k", f"triton and ({FIRST})", *WORKERS],
    "our speed": ["benchmarks/test_step.py", "--quick", "-k", "not compiled"],
    "races and graphs": ["tests/kernels/test_gpu.py", *WORKERS],
    "default training": [GRAPHS, "-k", "rollout", *WORKERS],
    "the whole step": ["tests/step", "tests/kernels/test_network.py", "-k", f"not ({FIRST})", *WORKERS],
    "compiled peers": ["benchmarks/test_step.py", "--quick"],
    "other training": [GRAPHS, "-k", "not rollout", *WORKERS],
    "training speed": ["benchmarks/test_training.py", "--quick"],
}


def missing():
    """All that the check needs and the machine lacks. Triton builds its launcher with a C compiler."""
    lacks = [f"pip install {PACKAGES.get(name, name)}" for name in MODULES if not importlib.util.find_spec(name)]
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        lacks.append("gcc")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        lacks.append("Python's headers (python3-dev)")
    if importlib.util.find_spec("torch") and not importlib.import_module("torch").cuda.is_available():
        lacks.append("a GPU")
    return lacks


def run_stage(name):
    arguments, figures = STAGES[name], report.ROOT / "runs/gpu-check.json"
    timed = arguments[0].startswith("benchmarks")
    figures.parent.mkdir(exist_ok=True)
    figures.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments, *[f"--benchmark-json={figures}"] * timed]
    status = subprocess.run(command, cwd=report.ROOT).returncode
    if timed and figures.exists() and figures.stat().st_size:
        report.keep(report.read_run(figures))
    return status == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=list(STAGES), help=", ".join(STAGES))
    stages = parser.parse_args().stages
    if unknown := set(stages) - set(STAGES):
        parser.error(f"there is no stage {', '.join(unknown)}")
    if lacks := missing():
        return f"gpu-check needs: {'; '.join(lacks)}"
    failed = []
    for name in stages:
        start = time.perf_counter()
        failed += [] if run_stage(name) else [name]
        print(
            f"== {name}: {'FAILED' if name in failed else 'passed'} in {time.perf_counter() - start:.0f} s", flush=True
        )
    print("Commit the figures in benchmarks/results and docs/results.")
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
