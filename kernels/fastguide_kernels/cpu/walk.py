"""A whole call: sharing the samples among threads, and the few numbers that each sample needs between two passes.

A sample is cut into chunks whose length depends on nothing else, and their sums are added in order. So the result has
the same bits for any number of threads.
"""

import functools
import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from fastguide_kernels import formulas
from fastguide_kernels.cpu.native import at, compiled, invoke, stack, take_ticket
from fastguide_kernels.cpu.passes import WEIGHTS
from fastguide_kernels.cpu.tiles import ALL_BUFFERS, PASS, TILE
from fastguide_kernels.formulas import apg, geometry, rescale, scale_of, zero_star
from fastguide_kernels.operands import GEOMETRY_SUMS, MAX_HISTORY, MOMENT_SUMS

for _formula in (scale_of, geometry, *formulas.RULES.values()):
    register_jitable(_formula)

CHUNK = 4 * TILE
SUMS = GEOMETRY_SUMS + MOMENT_SUMS
PILOT = 64  # elements whose means the moments of `rescale` are taken around
RESCALE, ZERO_STAR, APG = (list(formulas.RULES).index(name) + 1 for name in ("rescale", "zero_star", "apg"))
REDUCES, WRITES = 1, 2

# What is the same for every call of one kind. A loop that is not needed has the address 0.
KIND = np.dtype(
    [
        (name, "i8")
        for name in (
            "batch",
            "size",
            "layout",
            "stream",
            "work",
            "sum_loop",
            "sum_slots",
            "write_loop",
            "write_slots",
            "rule",
        )
    ]
)
# One call. Each of omega, start and end is its number, plus this sample's double if it has an address.
# `totals`, if given, receives the first `total_count` sums of each sample. `buffers` has `ALL_BUFFERS` for each thread.
CALL = np.dtype(
    [
        *[(name, "i8") for name in ("kind", "parallel", "threads", "stats", "totals", "total_count", "buffers")],
        ("addresses", "i8", 3),
        ("strides", "i8", 3),
        ("numbers", "f8", 3),
        *[(name, "f8") for name in ("origin", "direction", "gain", "lean", "pole", "first", "second")],
        *[(name, "f8") for name in ("euler", "state", "velocity")],
        ("history", "f8", MAX_HISTORY),
        ("forecast", "f8", 1 + MAX_HISTORY),
    ]
)
CALL_BYTES = CALL.itemsize  # the latents' addresses follow it
# What the threads of one round share.
_ROUND = np.dtype([(name, "i8") for name in ("ticket", "call", "sums", "passes", "grain")])
_SMALL = 128  # bytes, for any of the small records


@register_jitable
def _scalars(call: Any, sample: int) -> tuple[float, float, float, float]:
    """omega, 1 - s, t - s, and the scale from the model's outputs to velocities."""
    values = at(stack(_SMALL), np.float64)
    for k in range(3):
        values[k] = call.numbers[k]
        if call.addresses[k]:
            values[k] += at(call.addresses[k], np.float64)[sample * call.strides[k]]
    remaining = (1 - call.origin) - call.direction * values[1]
    return values[0], remaining, call.direction * (values[2] - values[1]), scale_of(call.gain, call.pole, remaining)


@register_jitable
def _add_chunks(sums: int, sample: int, chunks: int, totals: int) -> None:
    parts, result = at(sums + 8 * SUMS * chunks * sample, np.float64), at(totals, np.float64)
    for k in range(SUMS):
        result[k] = 0.0
        for chunk in range(chunks):
            result[k] += parts[chunk * SUMS + k]


def work(address: int) -> None:
    """One thread: takes shares of the chunks until none is left."""
    shared = at(address, _ROUND)
    call = at(shared.call, CALL)
    kind = at(call.kind, KIND)
    chunks = -(-kind.size // CHUNK)
    task_at, weights_at, totals = stack(_SMALL), stack(_SMALL), stack(_SMALL)
    task, w, sums = at(task_at, PASS), at(weights_at, WEIGHTS), at(totals, np.float64)
    task.layout, task.latents, task.weights = kind.layout, shared.call + CALL_BYTES, weights_at
    w.lean, w.state, w.extra = call.lean, call.state, 0.0
    for k in range(MAX_HISTORY):
        w.history[k] = call.history[k]
    for k in range(1 + MAX_HISTORY):
        w.forecast[k] = call.forecast[k]

    grains = kind.batch * chunks // shared.grain
    while True:
        share = take_ticket(address)
        if share >= call.threads:
            return
        task.buffers = call.buffers + share * ALL_BUFFERS
        begin, end = grains * share // call.threads * shared.grain, grains * (share + 1) // call.threads * shared.grain
        while begin < end:
            task.sample = sample = begin // chunks
            stop = min(end, (sample + 1) * chunks)
            for current in (REDUCES, WRITES):
                if not shared.passes & current:
                    continue
                if current == REDUCES:
                    task.loop, task.slots, w.cond_mean, w.delta_mean = kind.sum_loop, kind.sum_slots, 0.0, 0.0
                    if kind.rule == RESCALE:
                        count, sums[SUMS - 2], sums[SUMS - 1] = min(PILOT, kind.size), 0.0, 0.0
                        invoke(kind.stream, task_at, 0, count, totals)
                        w.cond_mean, w.delta_mean = sums[SUMS - 2] / count, sums[SUMS - 1] / count
                else:
                    task.loop, task.slots = kind.write_loop, kind.write_slots
                    omega, _, dt, scale = _scalars(call, sample)
                    w.omega, w.scale, w.step = omega, scale, scale * (call.euler * dt + call.velocity)
                    if kind.rule:
                        _add_chunks(shared.sums, sample, chunks, totals)
                        m, square = at(totals + 8 * GEOMETRY_SUMS, np.float64), scale * scale
                        moments = square * m[0], square * m[1], square * m[2], scale * m[3], scale * m[4]
                        if kind.rule == RESCALE:
                            w.omega, w.extra = rescale(moments, kind.size, omega, call.first, call.second)
                        elif kind.rule == ZERO_STAR:
                            w.omega, w.extra = zero_star(moments, kind.size, omega, call.first, call.second)
                        else:
                            w.omega, w.extra = apg(moments, kind.size, omega, call.first, call.second)
                for chunk in range(begin, stop):
                    first = (chunk - sample * chunks) * CHUNK
                    invoke(kind.stream, task_at, first, min(first + CHUNK, kind.size), shared.sums + 8 * SUMS * chunk)
            begin = stop


def run(address: int, sums: int) -> None:
    """Carries out the `CALL` at `address`. `sums` holds `SUMS` doubles for each chunk, all zero."""
    call, shared_at, totals = at(address, CALL), stack(_SMALL), stack(_SMALL)
    kind, shared = at(call.kind, KIND), at(shared_at, _ROUND)
    chunks = -(-kind.size // CHUNK)
    shared.call, shared.sums = address, sums

    # A thread that has whole samples runs both passes on each while it is in cache. Otherwise they are two rounds.
    passes = (REDUCES if kind.sum_loop else 0) | (WRITES if kind.write_loop else 0)
    whole = kind.batch % call.threads == 0 or kind.batch >= 8 * call.threads
    while passes:
        shared.ticket, shared.grain = 0, chunks if whole else 1
        shared.passes = passes if whole else passes & -passes
        passes -= shared.passes
        if call.threads > 1:
            invoke(call.parallel, kind.work, shared_at, call.threads, 0)
        else:
            invoke(kind.work, shared_at, 0, 0, 0)

    for sample in range(kind.batch if call.stats or call.totals else 0):
        _add_chunks(sums, sample, chunks, totals)
        m = at(totals, np.float64)
        if call.totals:
            for k in range(call.total_count):
                at(call.totals, np.float32)[call.total_count * sample + k] = m[k]
        else:
            _, remaining, dt, scale = _scalars(call, sample)
            cond_norm, delta_norm, cosine = geometry(scale * scale * m[0], scale * scale * m[1], m[2], scale * m[3])
            stats = math.log(cond_norm), math.log(delta_norm), cosine, math.log(remaining), math.log(dt)
            for k in range(5):
                at(call.stats, np.float32)[5 * sample + k] = stats[k]


@functools.cache
def addresses() -> tuple[int, int]:
    """Of `run` and `work`."""
    return compiled(run, types.void(types.int64, types.int64)), compiled(work, types.void(types.int64))
