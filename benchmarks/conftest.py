import importlib.metadata
import itertools

import pytest
import torch

from benchmarks.measure import DEVICE, as_graph, peak_bytes, synchronize

PACKAGES = ("torch", "triton", "numba", "diffusers")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only bf16, and only the shapes that the targets name")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_benchmark_update_machine_info(config, machine_info):
    installed = {d.name: d.version for d in importlib.metadata.distributions() if d.name in PACKAGES}
    cpu = f"{machine_info['cpu']['brand_raw']}, {torch.get_num_threads()} threads"
    machine_info["fastguide"] = {"device": torch.cuda.get_device_name() if DEVICE == "cuda" else cpu, **installed}


@pytest.fixture
def measure(benchmark):
    """Times `call`. A round is `calls` calls and one wait for the device, so the host's time is included."""

    def run(call, *, work, case, candidate, calls=1, rounds=9, moved=None, replay=False, **facts):
        def round_of(function):
            for _ in itertools.repeat(None, calls):
                function()
            synchronize()

        benchmark.group = f"{work} {case}"
        benchmark.extra_info.update(work=work, case=case, candidate=candidate, calls=calls, moved_bytes=moved, **facts)
        benchmark.pedantic(round_of, (call,), rounds=rounds, warmup_rounds=1)
        benchmark.extra_info["peak_bytes"] = peak_bytes(call)
        if replay and DEVICE == "cuda":
            benchmark.extra_info["replay_us"] = as_graph(call)

    return run
