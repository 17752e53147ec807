"""The guidance network for a few samples, where PyTorch would spend ten times as long on dispatch as on arithmetic.

It follows the reference's table of layers, and reads the live weights, so it keeps nothing that could go stale. Each
sample has a tape: the network's inputs and then every layer's outputs, in the table's order.
"""

import ctypes
import functools
import math
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import register_jitable
from torch import Tensor

from fastguide_kernels.cpu import threads
from fastguide_kernels.cpu.lanes import FP32, LANES, add_products, load, total, zero_sums
from fastguide_kernels.cpu.native import at, compiled, copy_bytes, invoke, take_ticket
from fastguide_kernels.formulas import clock, overlap
from fastguide_kernels.operands import FOURIER_WIDTH, NORM_EPS, WIDTH, Architecture, Network
from fastguide_kernels.reference import network

for _formula in (clock, overlap):
    register_jitable(_formula)

MOST_SAMPLES = 24  # beyond which a matrix product of PyTorch's is faster
ROWS = 4  # that share one read of the input
HALF = FOURIER_WIDTH // 2

# Places are in floats: `weights` in the flat vector, and the others on a tape. `adds` is negative for none.
LAYER = np.dtype([(name, "i8") for name in ("weights", "outputs", "inputs", "reads", "writes", "adds")])
# What follows from the architecture and the size of a sample.
MODEL = np.dtype(
    [
        *[(name, "i8") for name in ("multiply", "layers", "count", "length", "embedding_dim", "head", "text")],
        *[(name, "f8") for name in ("window", "shift")],
        ("frequencies", "f4", HALF),
        ("seen", "f4", 5),
        ("centre", "f4", 5),
    ]
)
_SHARED = "ticket", "layer", "repeated", "model", "parallel", "threads"
_CALL = *_SHARED, "batch", "weights", "embedding", "prompts", "stats", "tapes", "omega"
CALL = np.dtype([(name, "i8") for name in _CALL])
_Call = ctypes.c_int64 * len(_CALL)
_LAYER_BYTES = LAYER.itemsize


@register_jitable
def _dots(matrix: int, step: int, vector: int, count: int) -> tuple[float, float, float, float]:
    """The products of `ROWS` rows, `step` bytes apart, with a vector of `count` floats."""
    a = b = c = d = zero_sums()
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        v = load(vector, i, FP32)
        a, b = add_products(a, load(matrix, i, FP32), v), add_products(b, load(matrix + step, i, FP32), v)
        c = add_products(c, load(matrix + 2 * step, i, FP32), v)
        d = add_products(d, load(matrix + 3 * step, i, FP32), v)
    e, f, g, h = total(a), total(b), total(c), total(d)
    m, row = at(matrix, np.float32), step // 4
    for i in range(whole, count):
        x = at(vector, np.float32)[i]
        e, f, g, h = e + x * m[i], f + x * m[i + row], g + x * m[i + 2 * row], h + x * m[i + 3 * row]
    return e, f, g, h


@register_jitable
def _repeats(tape: Any, length: int, layer: Any) -> bool:
    """Whether the sample before has the same input to this layer, as it often has of the times and of the prompt."""
    for i in range(layer.reads, layer.reads + layer.inputs):
        if tape[i] != tape[i - length]:
            return False
    return layer.adds < 0


def multiply(address: int) -> None:
    """One thread: takes shares of the current layer's rows until none is left."""
    call = at(address, CALL)
    layer, length = at(call.layer, LAYER), at(call.model, MODEL).length
    matrix, step, groups = call.weights + 4 * layer.weights, 4 * layer.inputs, layer.outputs // ROWS
    while True:
        share = take_ticket(address)
        if share >= call.threads:
            return
        for group in range(groups * share // call.threads, groups * (share + 1) // call.threads):
            for sample in range(call.batch):  # while these rows are in the core's cache
                if not call.repeated >> sample & 1:
                    start = call.tapes + 4 * length * sample
                    products = _dots(matrix + step * ROWS * group, step, start + 4 * layer.reads, layer.inputs)
                    for k in range(ROWS):
                        at(start, np.float32)[layer.writes + ROWS * group + k] = products[k]


@register_jitable
def _activate(start: int, vectors: int, layer: Any) -> None:
    """The bias, the layer norm, the residual and SiLU, in place."""
    h, tape, count = at(start + 4 * layer.writes, np.float32), at(start, np.float32), layer.outputs
    v, mean, variance = at(vectors, np.float32), 0.0, 0.0
    for i in range(count):
        h[i] += v[i]
        mean += h[i]
    mean /= count
    for i in range(count):
        variance += (h[i] - mean) ** 2
    scale = 1 / math.sqrt(variance / count + NORM_EPS)
    for i in range(count):
        h[i] = (h[i] - mean) * scale * v[count + i] + v[2 * count + i]
    for i in range(count if layer.adds >= 0 else 0):
        h[i] += tape[layer.adds + i]
    for i in range(count):
        h[i] /= np.float32(1) + math.exp(-h[i])


@register_jitable
def _span(call: Any, sample: int) -> tuple[float, float]:
    stats = at(call.stats + 20 * sample, np.float32)
    return 1 - math.exp(stats[3]), math.exp(stats[4])


def run(address: int) -> None:
    """Carries out the `CALL` at `address`."""
    call = at(address, CALL)
    model = at(call.model, MODEL)
    for sample in range(call.batch):
        start, (s, dt) = call.tapes + 4 * model.length * sample, _span(call, sample)
        tape = at(start, np.float32)
        if sample and (s, dt) == _span(call, sample - 1):
            copy_bytes(start, start - 4 * model.length, 12 * FOURIER_WIDTH)
        else:
            for k, time in enumerate(clock(s, dt, model.window)):
                for i in range(HALF):
                    angle = np.float32(time * model.frequencies[i])
                    tape[2 * k * HALF + i], tape[(2 * k + 1) * HALF + i] = math.sin(angle), math.cos(angle)
        width = 4 * model.embedding_dim
        copy_bytes(start + 12 * FOURIER_WIDTH, call.embedding + width * (sample % call.prompts), width)
        for k in range(5):
            centred = at(call.stats, np.float32)[5 * sample + k] - model.centre[k]
            tape[3 * FOURIER_WIDTH + model.embedding_dim + k] = centred if model.seen[k] else 0.0

    for index in range(model.count):
        call.ticket, call.layer, call.repeated = 0, model.layers + _LAYER_BYTES * index, 0
        layer = at(call.layer, LAYER)
        for sample in range(1, call.batch):  # a bit for each
            call.repeated |= (
                _repeats(at(call.tapes + 4 * model.length * sample, np.float32), model.length, layer) << sample
            )
        if call.threads > 1:
            invoke(call.parallel, model.multiply, address, call.threads, 0)
        else:
            invoke(model.multiply, address, 0, 0, 0)
        for sample in range(call.batch):
            start = call.tapes + 4 * model.length * sample
            if call.repeated >> sample & 1:
                copy_bytes(start + 4 * layer.writes, start + 4 * (layer.writes - model.length), 4 * layer.outputs)
            else:
                _activate(start, call.weights + 4 * (layer.weights + layer.outputs * layer.inputs), layer)

    head = call.weights + 4 * model.head
    for sample in range(call.batch):
        start, (s, dt) = call.tapes + 4 * model.length * sample, _span(call, sample)
        logit = _dots(head, 0, start + 4 * (model.length - WIDTH), WIDTH)[0] + at(head, np.float32)[WIDTH]
        omega = math.log1p(math.exp(-abs(logit))) + (0.0 if logit < 0 else logit)  # softplus
        if model.window:
            gate = _dots(head + 4 * (WIDTH + 1), 0, start + 4 * model.text, WIDTH)[0]
            omega *= overlap(1 / (1 + math.exp(-gate)), model.window, model.shift, s, s + dt)
        at(call.omega, np.float64)[sample] = omega


@functools.cache
def _addresses() -> tuple[int, int]:
    return compiled(run, types.void(types.int64)), compiled(multiply, types.void(types.int64))


@functools.lru_cache(maxsize=256)
def _model(architecture: Architecture, size: int) -> tuple[Any, int, int, Any]:
    """The function, the address of a `MODEL`, the length of a tape, and what must live as long as that address."""
    widths, table = network.widths(architecture), network.LAYERS
    places = dict(zip(widths, np.cumsum([0, *widths.values()]).tolist(), strict=False))
    shapes = network.layout(architecture)
    offsets = dict(zip(shapes, np.cumsum([0, *map(math.prod, shapes.values())]).tolist(), strict=False))
    rows = [
        (offsets[f"{name}.weight"], *shapes[f"{name}.weight"], places[reads[0]], places[name], places.get(adds, -1))
        for name, (_, reads, adds) in table.items()
    ]
    layers, length, (entry, worker) = np.array(rows, LAYER), sum(widths.values()), _addresses()
    fields = worker, layers.ctypes.data, len(rows), length, architecture.embedding_dim, offsets["head.weight"]
    constants = (part.tolist() for part in network.constants(torch.zeros((), device="cpu"), architecture, size))
    model = np.array((*fields, places["text"], architecture.window, architecture.shift, *constants), MODEL)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry), model.ctypes.data, length, (model, layers)


def omega(given: Network, stats: Tensor, size: int, same_times: bool) -> Tensor:
    """As the reference's `omega`, for dense [B, 5] statistics."""
    (weights, embedding, architecture), batch = given, stats.shape[0]
    if batch > MOST_SAMPLES or weights.dtype != torch.float32:
        return network.omega(given, stats, size, same_times)
    function, model, length, _alive = _model(architecture, size)
    embedding, result = embedding.float(), stats.new_empty(batch, dtype=torch.float64)
    tapes, team = threads.scratch(4 * batch * length), (threads.PARALLEL, threads.count_for(weights.numel()))
    inputs = weights.data_ptr(), embedding.data_ptr(), embedding.shape[0], stats.data_ptr()
    function(_Call(0, 0, 0, model, *team, batch, *inputs, tapes, result.data_ptr()))
    return result
