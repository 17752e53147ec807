"""Triton's real launcher on a `libcuda` that runs nothing, and reports what each launch hands to it.

    python -m tests.kernels.stub_driver     # prints each launch's bytes as JSON, by dispatch and by relaunch

This needs gcc, and a process of its own.
"""

import ctypes
import functools
import json
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver

import fastguide as fg
from fastguide_kernels.gpu.launcher import Launcher
from tests.kernels import offline

# The calls whose answers matter. Any other that Triton's sources name does nothing, and succeeds.
ANSWERS = """
void (*listener)(void *config, long function, void **parameters);
static long modules;
int cuLaunchKernelEx(void *config, long function, void **values) { listener(config, function, values); return 0; }
int cuModuleLoadData(long *module) { *module = ++modules; return 0; }
int cuModuleGetFunction(long *function, long module) { *function = module; return 0; }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 1 << 16; return 0; }
int cuFuncGetAttribute(int *value, int which) { *value = which == 0 ? 1024 : 0; return 0; }  /* 0: the most threads */
int cuPointerGetAttribute(long *on_device, int which, long pointer) { *on_device = pointer; return 0; }
"""


def install(folder):
    sources = "".join(path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*"))
    names = {name + suffix for name in re.findall(r"\bcu[A-Z]\w+", sources) for suffix in ("", "_v2")}
    code = ANSWERS + "".join(f"int {name}() {{ return 0; }}\n" for name in names if f" {name}(" not in ANSWERS)
    library = f"{folder}/libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=code, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    stub = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    cuda = nvidia.CudaDriver()
    cuda.get_current_device, cuda.get_current_stream = lambda: 0, lambda device: 0
    cuda.get_current_target = lambda: offline.TARGETS["sm_90"]
    driver.set_active(cuda)
    offline.take_cpu_tensors()
    return stub


def launch_bytes(config, function, parameters):
    """The kernel, its CUlaunchConfig without the address of the attributes, and each parameter in its PTX."""
    ptx = next(kernel for kernel in offline.compiled_kernels() if kernel.function == function).asm["ptx"]
    widths = re.findall(r"\.param \.\D(\d+)", re.search(r"\.entry[^)]*", ptx)[0])
    values = [ctypes.string_at(parameters[i], int(bits) // 8) for i, bits in enumerate(widths)]
    grid, stream, attributes = (ctypes.string_at(config + at, size) for at, size in [(0, 28), (32, 8), (48, 4)])
    return b"".join([struct.pack("q", function), grid, stream, attributes, *values]).hex()


def unusual_calls():
    def in_place(x):
        fg.guided_euler_step(x, x, x, omega=2.0, s=0.1, t=0.2, out=x, backend="triton")

    inputs = {
        f"shifted by {shift}, {dtype}": torch.zeros(8200, dtype=dtype)[shift : shift + 8192].view(2, -1)
        for dtype, shift in [(torch.float32, 0), (torch.float32, 1), (torch.bfloat16, 0)]
    }
    inputs["over 2^31 elements"] = torch.empty(1, 2**31 + 4096, dtype=torch.bfloat16)  # never touched
    return {name: functools.partial(in_place, x) for name, x in inputs.items()}


def main(folder):
    seen, report, launch = [], {}, Launcher.launch
    callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_long, ctypes.POINTER(ctypes.c_void_p))
    listener = callback(lambda *arguments: seen.append(launch_bytes(*arguments)))
    ctypes.c_void_p.in_dll(install(folder), "listener").value = ctypes.cast(listener, ctypes.c_void_p).value

    def both_ways(launcher, tensors, numbers):
        launch(launcher, tensors, numbers)  # which may have to compile
        seen.clear()
        launcher.dispatch(tensors, numbers)
        launcher.dispatch = None  # so the next must be a relaunch
        launch(launcher, tensors, numbers)
        del launcher.dispatch
        dispatched, relaunched = seen
        doubles = struct.pack("3d", *numbers[:3]).hex()
        launches.append({"dispatched": dispatched, "relaunched": relaunched, "doubles": doubles})

    Launcher.launch = both_ways
    for name, call in (offline.calls() | unusual_calls()).items():
        launches = report[name] = []
        call()
    print(json.dumps(report))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
