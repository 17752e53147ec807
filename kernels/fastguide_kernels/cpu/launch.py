"""The Numba back end: a step's operands become one record in memory, and one call of C code that drops the GIL."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastguide_kernels import formulas
from fastguide_kernels.cpu import lanes, network, passes, results, threads, tiles, walk
from fastguide_kernels.cpu.passes import SLOTS, UNCOND, X
from fastguide_kernels.operands import CHECK_SUMS, MAX_HISTORY, Gradients, Network, Operands, Scalar
from fastguide_kernels.strides import Strides, coalesce

FORMS = {torch.float32: lanes.FP32, torch.bfloat16: lanes.BF16, torch.float16: lanes.FP16}
Latent = tuple[torch.dtype, Strides] | None

_NO_WEIGHTS = (0.0,) * MAX_HISTORY
_EULER = (1.0, 1.0, 0.0, *_NO_WEIGHTS, 0.0, *_NO_WEIGHTS)
_NO_TENSORS = (0,) * 6
_NO_RULE = ("", 0.0, 0.0)


class _Kind:
    """All that follows from the shape, strides and dtypes of a call, and from the terms that it has."""

    def __init__(
        self, work: str, shape: torch.Size, latents: Sequence[Latent], leans: bool, rule: str, with_stats: bool
    ) -> None:
        self.batch, size = shape[0], math.prod(shape[1:])
        self.elements = self.batch * size
        self.sums = ctypes.c_double * (self.batch * math.ceil(size / walk.CHUNK) * walk.SUMS)
        self.pack = struct.Struct(f"13q{walk.CALL_BYTES // 8 - 13}d{len(latents)}q{8 * (SLOTS - len(latents))}x").pack
        self.stats_like = torch.empty(self.batch, 5, dtype=torch.float32, device="cpu")  # the quickest way to allocate
        self.layout = _layout(shape, latents)

        forms = [FORMS[latent[0]] if latent else lanes.ABSENT for latent in latents]
        if set(forms) <= {lanes.BF16, lanes.ABSENT}:
            forms = [form and lanes.PAIRS for form in forms]
        written = (*forms, *[lanes.ABSENT] * (SLOTS - len(forms)))
        summed = (written[X] if with_stats or leans else lanes.ABSENT, *written[X + 1 : UNCOND + 1])
        sum_loop = passes.sum_loop(summed, leans, rule, with_stats) if rule or work == "stats" else 0
        if work == "backward":
            write_loop = passes.backward_loop(written)
        else:
            write_loop = work != "stats" and passes.step_loop(
                written, leans, rule, work != "step", with_stats and not rule, work == "check"
            )

        run, worker = walk.addresses()
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(run)
        fields = self.batch, size, self.layout.ctypes.data, tiles.stream_address(), worker
        loops = sum_loop, _slots(summed), write_loop, _slots(written), ["", *formulas.RULES].index(rule)
        self.record = np.array((*fields, *loops), walk.KIND)
        self.address = self.record.ctypes.data


_kind = functools.lru_cache(maxsize=1024)(_Kind)


def _slots(forms: Sequence[int]) -> int:
    return sum(1 << slot for slot, form in enumerate(forms) if form)


def _layout(shape: torch.Size, latents: Sequence[Latent]) -> np.ndarray:
    sizes, steps = coalesce(shape, [latent and latent[1] for latent in latents])
    layout = np.zeros((), tiles.LAYOUT)
    layout["rank"], layout["sizes"][: len(sizes)] = len(sizes), sizes
    packed = tuple(math.prod(sizes[:dim]) for dim in range(len(sizes)))
    for slot, (latent, step) in enumerate(zip(latents, steps, strict=True)):
        if latent:
            itemsize = layout["itemsize"][slot] = latent[0].itemsize
            layout["dense"][slot], layout["row"][slot] = step == packed, latent[1][0] * itemsize
            layout["strides"][slot * tiles.MAX_RANK :][: len(step)] = np.array(step) * itemsize
    return layout


def _run(
    work: str, o: Operands, latents: tuple[Tensor | None, ...], with_stats: bool, totals: Tensor | None = None
) -> Tensor | None:
    """Returns the statistics, if they are wanted. `totals` is [B] or [B, K] fp32, and gets each sample's first sums."""
    _, cond, _, omega, offset, start, end, convention, rule, _, _, memory = o
    if work == "stats":
        omega, rule = 0.0, None
    name, first, second = rule or _NO_RULE
    described: list[Latent] = []
    addresses = []
    for latent in latents:
        described.append(None if latent is None else (latent.dtype, latent.stride()))
        addresses.append(0 if latent is None else latent.data_ptr())
    kind = _kind(work, cond.shape, tuple(described), convention.lean != 0, name, with_stats)
    stats = torch.empty_like(kind.stats_like) if with_stats else None

    if type(omega) is type(start) is type(end) is float:
        scalars: Sequence[float] = (*_NO_TENSORS, omega + offset, start, end)
    else:
        doubles = [v.double() if isinstance(v, Tensor) else v for v in (omega, start, end)]  # alive until the end
        scalars = _scalars(doubles, offset)  # type: ignore[arg-type]
    mix = _EULER
    if memory is not None:
        unused = _NO_WEIGHTS[len(memory.history) :]
        forecast = (*memory.forecast, *unused) if memory.forecast else (0.0, *_NO_WEIGHTS)
        mix = (0.0, *memory.mix[:2], *memory.mix.history, *unused, *forecast)
    summed = (0, 0) if totals is None else (totals.data_ptr(), totals.numel() // kind.batch)
    team = threads.count_for(kind.elements)
    head = kind.address, threads.PARALLEL, team, 0 if stats is None else stats.data_ptr(), *summed
    buffers = threads.scratch(team * tiles.ALL_BUFFERS)
    kind.run(kind.pack(*head, buffers, *scalars, *convention, first, second, *mix, *addresses), kind.sums())
    return stats


def _scalars(values: Sequence[Scalar], offset: float) -> list[float]:
    """The addresses, strides and numbers of omega, start and end."""
    parts = [(v.data_ptr(), v.stride(0) if v.ndim else 0, 0.0) if isinstance(v, Tensor) else (0, 0, v) for v in values]
    addresses, strides, numbers = zip(*parts, strict=True)
    return [*addresses, *strides, numbers[0] + offset, *numbers[1:]]


def stats(o: Operands, private: bool = False) -> Tensor:
    return _run("stats", o, o[:3], True)  # type: ignore[return-value]


def step(o: Operands, private: bool = False) -> tuple[Tensor, Tensor | None]:
    """One pass for a given weight, after another that only reads if there is a rule or a network."""
    x, cond, uncond, omega, _, start, end, _, _, with_stats, out, memory = o
    if type(omega) is Network:
        geometry, same_times = stats(o), not (getattr(start, "ndim", 0) or getattr(end, "ndim", 0))
        weights = network.omega(omega, geometry, math.prod(cond.shape[1:]), same_times)
        return step(o._replace(omega=weights, with_stats=False))[0], geometry if with_stats else None
    if out is None:
        out = results.empty_like(cond if x is None else x)
    if memory is None:
        return out, _run("step", o, (x, cond, uncond, out), with_stats)
    latents = x, cond, uncond, out, memory.keep, *memory.history
    if not memory.forecast:
        return out, _run("mix", o, latents, with_stats)
    _run("check", o, latents, False, totals := cond.new_empty(len(cond), CHECK_SUMS, dtype=torch.float32))
    return out, totals


def backward(o: Operands, gradients: Gradients) -> None:
    """Fills the given `gradients` of a plain step. `o.x` is the gradient of its result."""
    *of_latents, of_omega = gradients
    velocities = (None, None) if of_omega is None else (o.cond, o.uncond)
    _run("backward", o, (o.x, *velocities, *of_latents), False, of_omega)
