"""What pytest-benchmark does not measure: peak memory, and the time of a call replayed in a CUDA graph."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def peak_bytes(call):
    """The most that PyTorch has allocated during one call, beyond what it held before."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def as_graph(call):
    """Microseconds of device time a call."""
    from triton.testing import do_bench_cudagraph

    return 1e3 * do_bench_cudagraph(call, rep=5, return_mode="median")
