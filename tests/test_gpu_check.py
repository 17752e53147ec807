"""`make gpu-check` must work on the first GPU machine that it meets."""

import json
import subprocess
import sys

from benchmarks import gpu_check, report

ABSENT = "numba diffusers transformers accelerate sklearn scipy matplotlib PIL einops click huggingface_hub"


def test_every_stage_finds_tests_with_only_the_listed_packages():
    code = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({ABSENT.split()}))
from benchmarks.gpu_check import STAGES
for name, arguments in STAGES.items():
    assert pytest.main(["--co", "-qq", "--disable-plugin-autoload", "-pxdist", "-pbenchmark", *arguments]) == 0, name
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=report.ROOT)


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "xdist", None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert gpu_check.missing()[:2] == ["pip install pytest-xdist", "gcc"]


def test_a_stage_leaves_its_figures_ready_to_commit(monkeypatch, tmp_path):
    for name in ("RESULTS", "PAGES"):
        monkeypatch.setattr(report, name, tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark times nothing in a worker
    selection = "sd3 and plain and (copy or eager or fastguide)"
    monkeypatch.setitem(gpu_check.STAGES, "small", ["benchmarks/test_step.py", "--quick", "-k", selection])
    assert gpu_check.run_stage("small")
    (kept,), (page,) = tmp_path.glob("*.json"), tmp_path.glob("*.md")
    assert {row["candidate"] for row in json.loads(kept.read_text())["rows"]} >= {"fastguide", "eager", "copy"}
    assert "1x16x128x128 bfloat16" in page.read_text()
