"""Runs the public calls on a stand-in for a GPU: Triton specialises and compiles for real, and nothing executes.

    python -m tests.kernels.offline sm_90     # prints what was compiled, as JSON

This needs a process of its own, since the interpreter replaces the compiler.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import fastguide as fg
from fastguide.schedules import DialSchedule
from fastguide.step import table
from fastguide.step.linear import Mix, Prediction, linear_step
from fastguide_kernels.gpu import launcher

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def install(target, on_launch):
    """Sends CPU tensors down the GPU path. `on_launch` gets what Triton's launcher would."""
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: TARGETS[target],
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            launcher_cls=lambda source, metadata: on_launch,
            utils=SimpleNamespace(
                get_device_properties=lambda device: {"max_shared_mem": 65536},
                load_binary=lambda name, binary, *_: (None, binary, 0, 0, 1024),
            ),
        )
    )
    triton.compiler.CompiledKernel._init_handles = _once(triton.compiler.CompiledKernel._init_handles)
    take_cpu_tensors()


def take_cpu_tensors():
    table._interpreting = lambda: True
    launcher.INTERPRETER_PROCESSORS = 132


def _once(load):
    return lambda kernel: None if kernel.function else load(kernel)


def calls():
    x, cond, uncond = torch.zeros(3, 2, 16, 64, 64, dtype=torch.bfloat16)
    bound = fg.LearnedSchedule(768).requires_grad_(False).bind(torch.zeros(2, 768))
    dial = DialSchedule(2048, window=0.45, shift=3.0).requires_grad_(False).bind(torch.zeros(2, 2048))
    per_sample = {"s": torch.zeros(2), "t": torch.ones(2, dtype=torch.float64)}

    def step(*operands, **options):
        options = {"omega": 2.0, "s": 0.1, "t": 0.2, "backend": "triton"} | options
        return fg.guided_euler_step(*operands or (x, cond, uncond), **options)

    def backward():
        leaves = [v.clone().requires_grad_() for v in (cond, uncond, torch.ones(2))]
        step(x, *leaves[:2], omega=leaves[2]).backward(x)

    def with_memory(**check):
        mix, history = Mix(0.9, 0.1, (0.4, 0.3, 0.2, 0.1)), [x.float() for _ in range(4)]
        options = {"prediction": Prediction(0.5, -2.0), "history": history, "keep": history[3], "backend": "triton"}
        linear_step(x, cond, uncond, omega=2.0, s=0.1, t=0.2, mix=mix, **options, **check)

    return {
        "plain": step,
        "statistics": lambda: step(return_stats=True),
        "statistics alone": lambda: fg.geometric_stats(x, cond, uncond, sigma=0.5, sigma_next=0.25, backend="triton"),
        "sliced, mixed": lambda: step(
            x.float()[:, :8], cond.half()[:, 8:], uncond[:, :8], return_stats=True, **per_sample
        ),
        "cropped": lambda: step(*(v[..., 16:48] for v in (x, cond, uncond))),
        "unguided": lambda: step(x, cond, None, omega=0.0, prediction="denoised"),
        "combine": lambda: fg.combine(cond, uncond, omega=2.0, backend="triton"),
        "memory": with_memory,
        "checked forecast": lambda: with_memory(forecast=(0.1, 2.0, -1.0, 0.3, 0.2)),
        "backward": backward,
        "rescale": lambda: step(rule=fg.Rescale(0.7)),
        "zero_star": lambda: step(rule=fg.ZeroStar()),
        "apg": lambda: step(rule=fg.APG()),
        "learned": lambda: step(omega=bound),
        "dial": lambda: step(omega=dial),
        "one element": lambda: step(*torch.zeros(3, 2, 1), omega=bound, rule=fg.Rescale(0.7), return_stats=True),
    }


def compiled_kernels():
    return [kernel for fn in launcher.KERNELS.values() for kernel in fn.device_caches[0][0].values()]


def describe(binary):
    assembly = next(k for k in compiled_kernels() if k.function is binary).asm
    if "ptx" not in assembly:
        text = assembly["amdgcn"]
        return {
            "wide_loads": len(re.findall(r"(?:global|buffer)_load_dwordx4", text)),
            "narrow_half_loads": len(re.findall(r"(?:global|buffer)_load_u?short", text)),
            "spill_bytes": int(re.search(r"ScratchSize: (\d+)", text)[1]),
        }
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary)
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32", assembly["ptx"])),
        "narrow_half_loads": len(re.findall(r"ld\.global\S*\.b16", assembly["ptx"])),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spill_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def main(target):
    launches, report = [], {}
    install(target, lambda *arguments: launches.append(arguments))
    for name, call in calls().items():
        launches.clear()
        call()
        report[name] = [describe(launch[4]) for launch in launches]
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
