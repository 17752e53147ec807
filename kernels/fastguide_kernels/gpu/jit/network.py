"""The guidance network for one sample, in fp32, from the flat vector that `reference.network.layout` describes.

The first layers of the time and text branches hold most of the weights and do not depend on the latents, so a
sample's programs share them out. The last program to arrive runs the rest.
"""

import math

import triton
import triton.language as tl

from fastguide_kernels import operands
from fastguide_kernels.gpu import geometry
from fastguide_kernels.gpu.jit.common import TINY

WIDTH = tl.constexpr(operands.WIDTH)
HIDDEN_FLOATS = tl.constexpr(geometry.HIDDEN_FLOATS)
STATS_WIDTH = tl.constexpr(operands.STATS_WIDTH)
FOURIER_WIDTH = tl.constexpr(operands.FOURIER_WIDTH)
FOURIER_SCALE = tl.constexpr(operands.FOURIER_SCALE)
LOG_PERIOD = tl.constexpr(math.log(operands.FOURIER_PERIOD))
RESIDUAL_BLOCKS = tl.constexpr(operands.RESIDUAL_BLOCKS)
NORM_EPS = tl.constexpr(operands.NORM_EPS)
TIME_INPUTS = tl.constexpr(3 * operands.FOURIER_WIDTH)
TRUNK_INPUTS = tl.constexpr(2 * operands.WIDTH + operands.STATS_WIDTH)

# Tiles are small on purpose: the registers that they take are taken from the streaming loop's occupancy too.
BRANCH_ROWS = tl.constexpr(16)
TEXT_COLUMNS = tl.constexpr(512)
TRUNK_ROWS = tl.constexpr(32)


@triton.jit
def fetch(pointers):
    return tl.load(pointers).to(tl.float32)


@triton.jit
def next_layer(layer, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    return layer + OUTPUTS * (INPUTS + 3)


@triton.jit
def silu(h):
    return h * tl.sigmoid(h)


@triton.jit
def bias_and_norm(h, layer, INPUTS: tl.constexpr):
    """The rest of a Dense-LayerNorm pair whose matrix product is `h`."""
    outputs: tl.constexpr = h.shape[0]
    bias = layer + outputs * INPUTS + tl.arange(0, outputs)
    h += fetch(bias)
    h -= tl.sum(h) / outputs
    return h * tl.rsqrt(tl.sum(h * h) / outputs + NORM_EPS) * fetch(bias + outputs) + fetch(bias + 2 * outputs)


@triton.jit
def product(matrix, h, ROW_STRIDE: tl.constexpr):
    """[WIDTH, len(h)] @ h, a tile of rows at a time."""
    tiles = tl.arange(0, WIDTH // TRUNK_ROWS)[:, None]
    pointers = matrix + tl.arange(0, TRUNK_ROWS)[:, None] * ROW_STRIDE + tl.arange(0, h.shape[0])[None, :]
    result = tl.zeros((WIDTH // TRUNK_ROWS, TRUNK_ROWS), tl.float32)
    for tile in range(WIDTH // TRUNK_ROWS):
        rows = tl.sum(fetch(pointers + tile * TRUNK_ROWS * ROW_STRIDE) * h[None, :], 1)
        result = tl.where(tiles == tile, rows[None, :], result)
    return tl.reshape(result, (WIDTH,))


@triton.jit
def time_rows(layer, rows, s, dt):
    column = tl.arange(0, FOURIER_WIDTH)
    half: tl.constexpr = FOURIER_WIDTH // 2
    frequency = FOURIER_SCALE * tl.exp((column % half).to(tl.float32) * (-LOG_PERIOD / half))
    phase = tl.where(column < half, 0.0, 1.5707963267948966)
    times = s, s + dt, dt
    terms = tl.zeros((BRANCH_ROWS, FOURIER_WIDTH), tl.float32)
    for k in tl.static_range(3):
        weights = fetch(layer + rows[:, None] * TIME_INPUTS + k * FOURIER_WIDTH + column[None, :])
        terms += weights * tl.sin(times[k] * frequency + phase)[None, :]
    return tl.sum(terms, 1)


@triton.jit
def text_rows(layer, rows, embedding, INPUTS: tl.constexpr):
    result = tl.zeros((BRANCH_ROWS,), tl.float32)
    for first in range(0, INPUTS, TEXT_COLUMNS):
        column = first + tl.arange(0, TEXT_COLUMNS)[None, :]
        weights = tl.load(layer + rows[:, None] * INPUTS + column, column < INPUTS, other=0.0).to(tl.float32)
        result += tl.sum(weights * tl.load(embedding + column, column < INPUTS, other=0.0).to(tl.float32), 1)
    return result


@triton.jit
def start_network(weights, embedding, hidden, s, dt, chunk, chunks, SPEC: tl.constexpr):
    """Stores this program's share of the two first products in `hidden`: WIDTH for time, then WIDTH for text."""
    for first in range(chunk.to(tl.int32) * BRANCH_ROWS, HIDDEN_FLOATS, chunks * BRANCH_ROWS):
        rows = first + tl.arange(0, BRANCH_ROWS)
        if first < WIDTH:
            result = time_rows(weights, rows, s, 0.0 if SPEC.window > 0 else dt)
        else:
            result = text_rows(next_layer(weights, WIDTH, TIME_INPUTS), rows - WIDTH, embedding, SPEC.embedding_dim)
        tl.store(hidden + rows, result)


@triton.jit
def overlap(gate, text, s, t, SPEC: tl.constexpr):
    """The share of the step from s to t that lies in the window."""
    opens = (1 - SPEC.window) * tl.sigmoid(tl.sum(fetch(gate + tl.arange(0, WIDTH)) * text))
    s = SPEC.shift * s / (1 + (SPEC.shift - 1) * s)
    t = SPEC.shift * t / (1 + (SPEC.shift - 1) * t)
    return tl.maximum(tl.minimum(t, opens + SPEC.window) - tl.maximum(s, opens), 0.0) / (t - s + TINY)


@triton.jit
def finish_network(layer, hidden, stats, s, dt, size, SPEC: tl.constexpr):
    """omega, once every program has stored its share of `hidden`."""
    unit = tl.arange(0, WIDTH)
    time = silu(bias_and_norm(tl.load(hidden + unit, cache_modifier=".cg"), layer, TIME_INPUTS))
    layer = next_layer(layer, WIDTH, TIME_INPUTS)
    text = silu(bias_and_norm(tl.load(hidden + WIDTH + unit, cache_modifier=".cg"), layer, SPEC.embedding_dim))
    layer = next_layer(layer, WIDTH, SPEC.embedding_dim)

    log_root_size = 0.5 * tl.log(tl.full((), size, tl.float32))
    inputs = stats[0] - log_root_size, stats[1] - log_root_size, stats[2], stats[3], stats[4]
    state = tl.zeros((STATS_WIDTH,), tl.float32)
    for k in tl.static_range(0 if SPEC.sees_state else 3, 4 if SPEC.window > 0 else 5):
        state += fetch(layer + tl.arange(0, STATS_WIDTH) * len(inputs) + k) * inputs[k]
    state = silu(bias_and_norm(state, layer, len(inputs)))
    layer = next_layer(layer, STATS_WIDTH, len(inputs))

    h = product(layer, time, TRUNK_INPUTS) + product(layer + WIDTH, text, TRUNK_INPUTS)
    h = silu(bias_and_norm(h + product(layer + 2 * WIDTH, state, TRUNK_INPUTS), layer, TRUNK_INPUTS))
    layer = next_layer(layer, WIDTH, TRUNK_INPUTS)
    for _ in range(RESIDUAL_BLOCKS):  # Eq. 28
        inner = silu(bias_and_norm(product(layer, h, WIDTH), layer, WIDTH))
        layer = next_layer(layer, WIDTH, WIDTH)
        h = silu(h + bias_and_norm(product(layer, inner, WIDTH), layer, WIDTH))
        layer = next_layer(layer, WIDTH, WIDTH)

    logit = tl.sum(fetch(layer + unit) * h) + fetch(layer + WIDTH)
    omega = tl.where(logit < 0, 0.0, logit) + tl.log(1 + tl.exp(-tl.abs(logit)))  # softplus
    if SPEC.window > 0:
        omega *= overlap(layer + WIDTH + 1, text, s, s + dt, SPEC)
    return omega
