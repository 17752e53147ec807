"""Where the host's time goes in a GPU step, measured without a GPU: `python -m benchmarks.host_path`.

Triton dispatches for real, to a stand-in for the driver. So the driver's launch and CUDA's allocator are left out.
"""

import timeit

import torch

import fastguide as fg
from fastguide_kernels.gpu import launcher
from tests.kernels import offline


def microseconds(call):
    call()
    return min(timeit.repeat(call, number=500, repeat=9)) / 500 * 1e6


def parts(omega, with_stats):
    x, cond, uncond = torch.zeros(3, 1, 16, 128, 128, dtype=torch.bfloat16)
    options = {"sigma": 0.5, "sigma_next": 0.25, "backend": "triton", "return_stats": with_stats, "omega": omega}

    def step():
        return fg.guided_euler_step(x, cond, uncond, **options)

    times = {}
    for name, launcher.RELAUNCH in {"through Triton's dispatch": False, "whole call": True}.items():
        launcher.launcher_for.cache_clear()
        times[name] = microseconds(step)
    real, launcher.Launcher.launch = launcher.Launcher.launch, lambda *_: None
    times["before the launch"] = microseconds(step)
    launcher.Launcher.launch = real
    return times


if __name__ == "__main__":
    offline.install("sm_90", lambda *_: None)
    bound = fg.LearnedSchedule(768).requires_grad_(False).bind(torch.zeros(1, 768))
    for work, call in {"plain": (3.0, False), "statistics": (3.0, True), "learned": (bound, False)}.items():
        print(f"{work:<11}", " | ".join(f"{name} {us:.1f}" for name, us in parts(*call).items()))
