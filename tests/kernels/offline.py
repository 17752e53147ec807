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
from fastguide.step import backends
from fastguide_kernels import plan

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
    backends._interpreting = lambda: True
    plan.INTERPRETER_PROCESSORS = 132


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

    return {
        "plain": step,
        "statistics": lambda: step(return_stats=True),
        "statistics alone": lambda: fg.geometric_stats(x, cond, uncond, sigma=0.5, sigma_next=0.25, backend="triton"),
        "sliced, mixed": lambda: step(
            x.float()[:, :8], cond.half()[:, 8:], uncond[:, :8], return_stats=True, **per_sample
        ),
        "cropped": lambda: step(*(v[..., 16:48] for v in (x, cond, uncond))),
        "backward": backward,
        "rescale": lambda: step(rule=fg.Rescale(0.7)),
        "zero_star": lambda: step(rule=fg.ZeroStar()),
        "apg": lambda: step(rule=fg.APG()),
        "learned": lambda: step(omega=bound),
        "dial": lambda: step(omega=dial),
        "one element": lambda: step(*torch.zeros(3, 2, 1), omega=bound, rule=fg.Rescale(0.7), return_stats=True),
    }


def describe(binary):
    kernels = (k for fn in plan.KERNELS.values() for k in fn.device_caches[0][0].values())
    assembly = next(k for k in kernels if k.function is binary).asm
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


def relaunch_matches_dispatch(launches):
    """Whether relaunching picks the binary, grid and arguments that Triton's dispatch does, as inputs vary."""
    memory = torch.zeros(3, 8200)
    inputs = [[row[shift : shift + 8192].view(2, -1) for row in memory.to(dtype)]
              for dtype, shift in [(torch.float32, 0), (torch.float32, 1), (torch.bfloat16, 0)]]  # fmt: skip
    seen = []
    for plan.RELAUNCH in (False, True, True):
        launches.clear()
        for operands in inputs:
            fg.guided_euler_step(*operands, omega=2.0, s=0.1, t=0.2, out=operands[0], backend="triton")
        relaunched = all(isinstance(launch[9], int) for launch in launches)
        seen.append([[a.data_ptr() if torch.is_tensor(a) else a for a in (*ln[:6], *ln[9:])] for ln in launches])
    return relaunched and seen[0] == seen[2] and len({launch[4] for launch in seen[0]}) == len(inputs)


def main(target):
    launches, report = [], {}
    install(target, lambda *arguments: launches.append(arguments))
    for name, call in calls().items():
        launches.clear()
        call()
        report[name] = [describe(launch[4]) for launch in launches]
    print(json.dumps({"calls": report, "relaunch": target == "sm_90" and relaunch_matches_dispatch(launches)}))


if __name__ == "__main__":
    main(sys.argv[1])
