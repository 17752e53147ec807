"""What is particular to the CPU back end: rounding by hand, threads, forks and the disk cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastguide as fg

pytest.importorskip("numba")
ROOT = Path(__file__).parents[2]
STEP = """
import os, sys, torch, fastguide as fg
x = torch.ones(1, 1 << 20)
step = lambda: fg.guided_euler_step(x, x, x, omega=1.0, s=0.0, t=0.5)[0, ::4096].tolist() == [1.5] * 256
"""


def run(code, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "kernels")} | environment
    command = [sys.executable, "-c", STEP + code]
    done = subprocess.run(command, cwd=ROOT, env=environment, timeout=300, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_number_rounds_as_in_pytorch(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)[None]
    zero, options = torch.zeros_like(every), {"omega": 0.0, "s": 0.0, "t": 1.0, "backend": "cpu"}
    finite = every.float().nan_to_num(0, 0, 0)
    dropped = 16 if dtype == torch.bfloat16 else 13
    near_ties = [(finite.view(torch.int32) + (1 << dropped - 1) + by).view(torch.float32) for by in (-1, 0, 1)]
    widest_nan = torch.full_like(finite, 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    for value in (*near_ties, widest_nan):
        result = fg.guided_euler_step(zero, value, None, **options)
        torch.testing.assert_close(result, value.to(dtype), atol=0, rtol=0, equal_nan=True)
    other = finite.flip(1).to(dtype)
    result = fg.guided_euler_step(every, other, None, **options)
    torch.testing.assert_close(result, (every.float() + other).to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rule", [None, fg.Rescale(0.7)])
@pytest.mark.parametrize("shape", [(1, 200_003), (3, 70_001), (26, 17_000)])
def test_the_number_of_threads_changes_no_bit(shape, rule):
    operands, before, results = torch.randn(3, *shape), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(fg.guided_euler_step(*operands, omega=3.0, s=0.1, t=0.2, rule=rule, return_stats=True))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_takes_pytorchs_threads_and_survives_a_fork():
    run(
        """
threads = lambda: len(os.listdir("/proc/self/task"))
assert step() and "fastguide_kernels.cpu.launch" in sys.modules
torch.set_num_threads(3)
before = threads()
assert step() and threads() == before + 2
x + x
assert threads() == before + 2
if (child := os.fork()) == 0:
    os._exit(0 if step() else 1)
assert os.waitpid(child, 0)[1] == 0 and step()
""",
        OMP_NUM_THREADS="1",
    )


def test_a_large_result_reuses_memory_only_when_no_view_of_it_is_left():
    x = torch.ones(2, 4, 1024, 1025).contiguous(memory_format=torch.channels_last)

    def step(t):
        return fg.guided_euler_step(x, x, None, omega=0, s=0, t=t, backend="cpu")

    first = step(0.5)
    address, view = first.data_ptr(), first[1, 2].numpy()
    del first
    second = step(0.25)
    assert (view == 1.5).all()
    del view
    third = step(1.0)
    assert third.data_ptr() == address or sys.platform != "linux"
    assert third.stride() == x.stride()
    assert (second == 1.25).all()
    assert (third == 2).all()


def test_a_second_process_compiles_nothing():
    x = torch.ones(1, 20)
    fg.guided_euler_step(x, x, x, omega=1.0, s=0.0, t=0.5)
    log = run("assert step()", NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log
    assert "data saved" not in log


def test_a_numba_that_cannot_load_leaves_the_reference():
    assert "using plain PyTorch" in run("assert step()", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="-f16c")


def test_a_thread_with_a_small_stack():
    run(
        """
import threading
results, strided = [step()], x.view(1, 1024, 1024).mT[:, ::2]
strides = lambda: fg.guided_euler_step(strided, strided, strided, omega=1.0, s=0.0, t=0.5, backend="cpu")
strides()
threading.stack_size(128 << 10)
thread = threading.Thread(target=lambda: results.extend([step(), bool((strides() == 1.5).all())]))
thread.start()
thread.join()
assert results == [True] * 3
"""
    )


def test_an_emptied_cache_and_a_python_without_madv_free(tmp_path):
    run("assert step()", NUMBA_CACHE_DIR=str(tmp_path))
    for index in (indexes := list(tmp_path.rglob("*.nbi"))):
        index.write_bytes(b"")
    large = "import mmap; vars(mmap).pop('MADV_FREE', 0); x = torch.ones(1, 1 << 23); step()\n"
    assert indexes
    assert run(f"assert step()\n{large}", NUMBA_CACHE_DIR=str(tmp_path)) == ""
    assert all(index.stat().st_size for index in indexes)
