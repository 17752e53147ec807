"""The guidance network of appendix C, as a function of one flat weight vector.

The vector is flat so that a kernel reads the live parameters through one pointer: no packed copy can go stale.
"""

import math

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


def fourier(times: Tensor) -> Tensor:
    """[..., K] times -> [..., K * FOURIER_WIDTH]: for each time its sines, then its cosines."""
    half = FOURIER_WIDTH // 2
    frequencies = FOURIER_SCALE * FOURIER_PERIOD ** (-torch.arange(half, device=times.device, dtype=times.dtype) / half)
    angles = times[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def _normalised(w: dict[str, Tensor], name: str, h: Tensor) -> Tensor:
    return F.layer_norm(h, h.shape[-1:], w[f"{name}.gain"], w[f"{name}.shift"], NORM_EPS)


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


def omega(
    network: Network, stats: Tensor, size: int, same_times: bool = False, times: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """[..., 5] statistics of latents with `size` elements a sample -> [...] weights, in the dtype of `stats`.

    The embedding broadcasts against them, so the text branch runs once a prompt. The time branch runs once if all
    samples have the `same_times`, or T times given `times`: [T, 5] statistics, and a [..., T] one-hot choice of them.
    """
    architecture = network.architecture
    w = unpack(network.weights.to(stats.dtype), architecture)
    from_time, from_text, from_geometry = w["trunk.weight"].split([WIDTH, WIDTH, STATS_WIDTH], dim=1)
    sees_dt = not architecture.window
    log_norms, cosine, log_remaining, log_dt = stats.split([2, 1, 1, 1], dim=-1)
    seen_log_dt = log_dt if sees_dt else torch.zeros_like(log_dt)  # a step may have no length
    # Norms become root mean squares, so that one network serves every resolution.
    state = torch.cat([log_norms - 0.5 * math.log(max(size, 1)), cosine], dim=-1) * architecture.sees_state

    with torch.autocast(stats.device.type, enabled=False):
        s, dt = _span(times[0] if times else stats[:1] if same_times else stats)
        time = F.silu(_dense(w, "time", fourier(torch.stack([s, s + sees_dt * dt, sees_dt * dt], dim=-1))))
        time = F.linear(time, from_time, w["trunk.bias"])
        text = F.silu(_dense(w, "text", network.embedding.to(stats.dtype)))
        geometry = F.silu(_dense(w, "stats", torch.cat([state, log_remaining, seen_log_dt], dim=-1)))
        h = F.linear(geometry, from_geometry) + F.linear(text, from_text) + (times[1] @ time if times else time)
        h = F.silu(_normalised(w, "trunk", h))
        for i in range(RESIDUAL_BLOCKS):
            h = F.silu(h + _dense(w, f"block{i}.outer", F.silu(_dense(w, f"block{i}.inner", h))))  # Eq. 28
        weight = F.softplus(F.linear(h, w["head.weight"], w["head.bias"])).squeeze(-1)
    if not architecture.window:
        return weight
    s, dt = _span(stats)
    return weight * _overlap(architecture, w, text, s, s + dt)
