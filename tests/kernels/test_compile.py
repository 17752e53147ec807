"""Every kernel compiles for NVIDIA and AMD GPUs, with wide loads and few registers, and is launched right."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


def report_of(module, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "kernels")}
    return json.loads(subprocess.check_output([sys.executable, "-m", module, *arguments], cwd=ROOT, env=environment))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_ahead_of_time(target):
    report = report_of("tests.kernels.offline", target)

    assert len(report.pop("one element")) == 2
    for call, launches in report.items():
        assert launches, call
        for kernel in launches:
            assert kernel["wide_loads"] >= 2, call
            assert kernel["narrow_half_loads"] <= (2 if call == "rescale" else 0), call  # its pilot means
            assert kernel.get("registers", 0) <= 128, call  # 16 warps must fit one multiprocessor
            assert kernel["spill_bytes"] <= 32, call  # the slow path of sin keeps 32 bytes on the stack


def test_a_relaunch_gives_the_driver_the_bytes_that_dispatch_does():
    report = report_of("tests.kernels.stub_driver")
    assert len(report) > 15
    for call, launches in report.items():
        assert launches, call
        for launch in launches:
            assert launch["relaunched"] == launch["dispatched"], call
            assert launch["doubles"] in launch["relaunched"], call
    kernels = {launches[0]["relaunched"][:16] for call, launches in report.items() if call.startswith("shifted")}
    assert len(kernels) == 3  # each dtype and alignment has its own
