"""The guidance network of appendix C, as a function of one flat weight vector.

The vector is flat so that a kernel reads the live parameters through one pointer: no packed copy can go stale.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide_kernels.operands import (
    FOURIER_PERIOD,
    FOURIER_SCALE,
    FOURIER_WIDTH,
    NORM_EPS,
    RESIDUAL_BLOCKS,
    STATS_WIDTH,
    TINY,
    WIDTH,
    Architecture,
    Network,
)

Times = tuple[Tensor, Tensor]


def layout(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor in the flat vector, in order. `gpu.jit.network` walks the same order."""
    layers = {
        "time": (WIDTH, 3 * FOURIER_WIDTH),
        "text": (WIDTH, architecture.embedding_dim),
        "stats": (STATS_WIDTH, 5),
        "trunk": (WIDTH, 2 * WIDTH + STATS_WIDTH),
        **{f"block{i}.{half}": (WIDTH, WIDTH) for i in range(RESIDUAL_BLOCKS) for half in ("inner", "outer")},
    }
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in layers.items():
        shapes[f"{name}.weight"] = shape
        shapes |= {f"{name}.{vector}": shape[:1] for vector in ("bias", "gain", "shift")}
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


def prepare(weights: Tensor, architecture: Architecture, size: int) -> Layers:
    """For latents with `size` elements a sample."""
    w, index = unpack(weights, architecture), torch.arange(5, device=weights.device)
    seen = (index >= (0 if architecture.sees_state else 3)) & (index < (4 if architecture.window else 5))
    centre = (index < 2).to(weights.dtype) * (0.5 * math.log(max(size, 1)))
    trunk = w["trunk.weight"].split([WIDTH, WIDTH, STATS_WIDTH], dim=1)
    return Layers(w, trunk, architecture, _frequencies(weights), seen, centre)


def _normalised(w: dict[str, Tensor], name: str, h: Tensor) -> Tensor:
    return torch.layer_norm(h, h.shape[-1:], w[f"{name}.gain"], w[f"{name}.shift"], NORM_EPS)


def _dense(w: dict[str, Tensor], name: str, h: Tensor) -> Tensor:
    return _normalised(w, name, F.linear(h, w[f"{name}.weight"], w[f"{name}.bias"]))


def _overlap(architecture: Architecture, w: dict[str, Tensor], text: Tensor, s: Tensor, t: Tensor) -> Tensor:
    """The share of the step from s to t that lies in the window. It is continuous in the window's place."""
    window, shift = architecture.window, architecture.shift
    opens = (1 - window) * (text * w["gate"]).sum(-1).sigmoid()
    s, t = (shift * time / (1 + (shift - 1) * time) for time in (s, t))
    return (t.minimum(opens + window) - s.maximum(opens)).clamp(min=0) / (t - s + TINY)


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
        clock = [s, s, torch.zeros_like(s)] if architecture.window else [s, s + dt, dt]
        time = F.silu(_dense(w, "time", fourier(torch.stack(clock, dim=-1), frequencies)))
        time = F.linear(time, from_time, w["trunk.bias"])
        text = F.silu(_dense(w, "text", embedding.to(stats.dtype)))
        geometry = F.silu(_dense(w, "stats", torch.where(seen, stats - centre, 0.0)))
        h = F.linear(geometry, from_geometry) + F.linear(text, from_text) + (times[1] @ time if times else time)
        h = F.silu(_normalised(w, "trunk", h))
        for i in range(RESIDUAL_BLOCKS):
            h = F.silu(h + _dense(w, f"block{i}.outer", F.silu(_dense(w, f"block{i}.inner", h))))  # Eq. 28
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
