"""Every kernel compiles for NVIDIA and AMD GPUs, with wide loads and within its register budget."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_ahead_of_time(target):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "kernels")}
    command = [sys.executable, "-m", "tests.kernels.offline", target]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))

    assert len(report["calls"].pop("one element")) == 2
    for call, launches in report["calls"].items():
        assert launches, call
        for kernel in launches:
            assert kernel["wide_loads"] >= 2, call
            assert kernel["narrow_half_loads"] <= (2 if call == "rescale" else 0), call  # its pilot means
            assert kernel.get("registers", 0) <= 128, call  # 16 warps must fit one multiprocessor
            assert kernel["spill_bytes"] <= 32, call  # the slow path of sin keeps 32 bytes on the stack
    assert report["relaunch"] or target != "sm_90"
