"""The guidance network of appendix C, as a function of one flat weight vector.

The vector is flat so that a kernel reads the live parameters through one pointer: no packed copy can go stale.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide_kernels import formulas
from fastguide_kernels.operands import (
    FOURIER_PERIOD,
    FOURIER_SCALE,
    FOURIER_WIDTH,
    NORM_EPS,
    RESIDUAL_BLOCKS,
    STATS_WIDTH,
    WIDTH,
    Architecture,
    Network,
)

Times = tuple[Tensor, Tensor]


class Layer(NamedTuple):
    """silu(LayerNorm(Dense(what it reads, side by side)) + what it adds)."""

    outputs: int
    reads: tuple[str, ...]
    adds: str = ""


def _blocks() -> Iterator[tuple[str, Layer]]:
    """Eq. 28."""
    before = "trunk"
    for i in range(RESIDUAL_BLOCKS):
        yield f"block{i}.inner", Layer(WIDTH, (before,))
        yield f"block{i}.outer", Layer(WIDTH, (f"block{i}.inner",), before)
        before = f"block{i}.outer"


BLOCKS = dict(_blocks())
LAYERS = {
    "time": Layer(WIDTH, ("clock",)),
    "text": Layer(WIDTH, ("embedding",)),
    "stats": Layer(STATS_WIDTH, ("geometry",)),
    "trunk": Layer(WIDTH, ("time", "text", "stats")),
    **BLOCKS,
}


def widths(architecture: Architecture) -> dict[str, int]:
    """Of the network's three inputs, and then of each layer's outputs."""
    inputs = {"clock": 3 * FOURIER_WIDTH, "embedding": architecture.embedding_dim, "geometry": 5}
    return inputs | {name: layer.outputs for name, layer in LAYERS.items()}


def layout(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor in the flat vector, in order. `gpu.jit.network` walks the same order."""
    width = widths(architecture)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in LAYERS.items():
        shapes[f"{name}.weight"] = layer.outputs, sum([width[source] for source in layer.reads])
        shapes |= {f"{name}.{vector}": (layer.outputs,) for vector in ("bias", "gain", "shift")}
    shapes |= {"head.weight": (1, WIDTH), "head.bias": (1,)}
    return shapes | {"gate": (WIDTH,)} if architecture.window else shapes


def unpack(weights: Tensor, architecture: Architecture) -> dict[str, Tensor]:
    """Named views of the flat vector."""
    shapes = layout(architecture)
    parts = weights.split([math.prod(shape) for shape in shapes.values()])
    named = zip(shapes.items(), parts, strict=True)
    return {name: part.view(shape) if len(shape) > 1 else part for (name, shape), part in named}


def _frequencies(like: Tensor) -> Tensor:
    half = FOURIER_WIDTH // 2
    return FOURIER_SCALE * FOURIER_PERIOD ** (-torch.arange(half, device=like.device, dtype=like.dtype) / half)


def fourier(times: Tensor, frequencies: Tensor | None = None) -> Tensor:
    """[..., K] times -> [..., K * FOURIER_WIDTH]: for each time its sines, then its cosines."""
    angles = times.unsqueeze(-1) * (_frequencies(times) if frequencies is None else frequencies)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class Layers(NamedTuple):
    """All that the network needs besides its inputs. The weights are views, and the rest depends on none of them."""

    w: dict[str, Tensor]
    trunk: tuple[Tensor, ...]  # its columns for the time, text and statistics branches
    architecture: Architecture
    frequencies: Tensor
    seen: Tensor  # [5]: which statistics the network sees
    centre: Tensor  # [5]: turns norms into root mean squares, so that one network serves every resolution


def constants(like: Tensor, architecture: Architecture, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last three of `Layers`, for latents with `size` elements a sample."""
    index = torch.arange(5, device=like.device)
    seen = (index >= (0 if architecture.sees_state else 3)) & (index < (4 if architecture.window else 5))
    return _frequencies(like), seen, (index < 2).to(like.dtype) * (0.5 * math.log(max(size, 1)))


def prepare(weights: Tensor, architecture: Architecture, size: int) -> Layers:
    w = unpack(weights, architecture)
    trunk = w["trunk.weight"].split([WIDTH, WIDTH, STATS_WIDTH], dim=1)
    return Layers(w, trunk, architecture, *constants(weights, architecture, size))


def _normalised(w: dict[str, Tensor], name: str, h: Tensor) -> Tensor:
    return torch.layer_norm(h, h.shape[-1:], w[f"{name}.gain"], w[f"{name}.shift"], NORM_EPS)


def _dense(w: dict[str, Tensor], name: str, h: Tensor) -> Tensor:
    return _normalised(w, name, F.linear(h, w[f"{name}.weight"], w[f"{name}.bias"]))


def _overlap(architecture: Architecture, w: dict[str, Tensor], text: Tensor, s: Tensor, t: Tensor) -> Tensor:
    return formulas.overlap((text * w["gate"]).sum(-1).sigmoid(), architecture.window, architecture.shift, s, t)


def gates(network: Network, s: Tensor, t: Tensor) -> Tensor:
    """The window's factor on omega, which needs no latent. `s` and `t` broadcast against [B]."""
    w = unpack(network.weights.to(s.dtype), network.architecture)
    with torch.autocast(s.device.type, enabled=False):
        return _overlap(network.architecture, w, F.silu(_dense(w, "text", network.embedding.to(s.dtype))), s, t)


def _span(stats: Tensor) -> tuple[Tensor, Tensor]:
    """s and t - s."""
    remaining, dt = stats[..., 3:].exp().unbind(-1)
    return 1 - remaining, dt


def evaluate(
    layers: Layers, embedding: Tensor, stats: Tensor, same_times: bool = False, times: Times | None = None
) -> Tensor:
    """`omega` for layers that are already prepared."""
    w, (from_time, from_text, from_geometry), architecture, frequencies, seen, centre = layers
    with torch.autocast(stats.device.type, enabled=False):
        s, dt = _span(times[0] if times else stats[:1] if same_times else stats)
        clock = formulas.clock(s, dt, architecture.window)
        time = F.silu(_dense(w, "time", fourier(torch.stack(clock, dim=-1), frequencies)))
        time = F.linear(time, from_time, w["trunk.bias"])
        text = F.silu(_dense(w, "text", embedding.to(stats.dtype)))
        geometry = F.silu(_dense(w, "stats", torch.where(seen, stats - centre, 0.0)))
        h = F.linear(geometry, from_geometry) + F.linear(text, from_text) + (times[1] @ time if times else time)
        outputs = {"trunk": F.silu(_normalised(w, "trunk", h))}
        for name, (_, (source,), adds) in BLOCKS.items():
            h = _dense(w, name, outputs[source])
            h = outputs[name] = F.silu(outputs[adds] + h if adds else h)
        weight = F.softplus(F.linear(h, w["head.weight"], w["head.bias"])).squeeze(-1)
    if not architecture.window:
        return weight
    if times:
        s, dt = _span(stats)
    return weight * _overlap(architecture, w, text, s, s + dt)


def omega(network: Network, stats: Tensor, size: int, same_times: bool = False, times: Times | None = None) -> Tensor:
    """[..., 5] statistics of latents with `size` elements a sample -> [...] weights, in the dtype of `stats`.

    The embedding broadcasts against them, so the text branch runs once a prompt. The time branch runs once if all
    samples have the `same_times`, or T times given `times`: [T, 5] statistics, and a [..., T] one-hot choice of them.
    """
    layers = prepare(network.weights.to(stats.dtype), network.architecture, size)
    return evaluate(layers, network.embedding, stats, same_times, times)
