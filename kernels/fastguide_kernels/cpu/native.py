"""C functions from Numba: compiling them, and the pointers and calls that they work with."""

import contextlib
import platform
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

# Without this instruction LLVM calls a library for fp16 that Numba does not link, and the process would end.
_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
if platform.machine().lower() in ("x86_64", "amd64") and "+f16c" not in _FEATURES:
    raise ImportError("Numba is compiling for an x86 CPU without F16C")

_HERE = Path(__file__).parent
_SOURCES = [*sorted(_HERE.glob("*.py")), _HERE.parent / "formulas.py", _HERE.parent / "operands.py"]
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))
_alive: list[Any] = []


def compiled(function: Callable[..., Any], signature: Any, *variant: object) -> int:
    """The address of `function` as C code, from Numba's disk cache if it is there.

    The cache goes by name, and notices changes to one file only. So the name holds a digest of all the sources, and
    the `variant`: two processes that add variants under one name can overwrite each other's code.
    """
    function.__qualname__ = "_".join(map(str, [function.__name__, *variant, _DIGEST]))
    try:
        native = numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except Exception:  # the cache has no writable folder, or a damaged file. Any other error comes again.
        with contextlib.suppress(RuntimeError, OSError):
            FunctionCache(function).flush()  # so that the next process can store its code
        native = numba.cfunc(signature, error_model="numpy")(function)
    _alive.append(native)
    return int(native.address)


@intrinsic
def at(_: Any, address: Any, kind: Any) -> Any:
    """A pointer to numbers of a NumPy type, or the record of a structured dtype, at `address`."""
    result = kind.dtype if isinstance(kind.dtype, types.Record) else types.CPointer(kind.dtype)
    return result(types.int64, kind), lambda context, builder, _, v: builder.inttoptr(
        v[0], context.get_value_type(result)
    )


@intrinsic(prefer_literal=True)
def stack(_: Any, size: Any) -> Any:
    """The address of `size` bytes that last until the function returns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.IntType(8), size=size.literal_value)
        memory.align = 64
        return builder.ptrtoint(memory, ir.IntType(64))

    return types.int64(size), emit


@intrinsic
def invoke(_: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Calls the C function at an address with four integers or addresses."""
    kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4).as_pointer()

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], kind), values[1:])

    return types.void(*[types.int64] * 5), emit


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """Adds one to the integer at an address, atomically, and returns what it was."""
    word = ir.IntType(64)
    return types.int64(types.int64), lambda _, builder, __, v: builder.atomic_rmw(
        "add", builder.inttoptr(v[0], word.as_pointer()), word(1), "monotonic"
    )


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(v, cgutils.voidptr_t) for v in values[:2]), values[2], 1)

    return types.void(*[types.int64] * 3), emit
