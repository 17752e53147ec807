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
    WIDTH,
    Network,
)


def layout(embedding_dim: int) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor in the flat vector, in order. `jit.network` walks the same order."""
    layers = {
        "time": (WIDTH, 3 * FOURIER_WIDTH),
        "text": (WIDTH, embedding_dim),
        "stats": (STATS_WIDTH, 5),
        "trunk": (WIDTH, 2 * WIDTH + STATS_WIDTH),
        **{f"block{i}.{half}": (WIDTH, WIDTH) for i in range(RESIDUAL_BLOCKS) for half in ("inner", "outer")},
    }
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in layers.items():
        shapes[f"{name}.weight"] = shape
        shapes |= {f"{name}.{vector}": shape[:1] for vector in ("bias", "gain", "shift")}
    return shapes | {"head.weight": (1, WIDTH), "head.bias": (1,)}


def unpack(weights: Tensor, embedding_dim: int) -> dict[str, Tensor]:
    """Named views of the flat vector."""
    shapes = layout(embedding_dim)
    parts = weights.split([math.prod(shape) for shape in shapes.values()])
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def fourier(times: Tensor) -> Tensor:
    """[B, K] times -> [B, K * FOURIER_WIDTH]: for each time its sines, then its cosines."""
    half = FOURIER_WIDTH // 2
    frequencies = FOURIER_SCALE * FOURIER_PERIOD ** (-torch.arange(half, device=times.device, dtype=times.dtype) / half)
    angles = times[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(1)


def omega(network: Network, stats: Tensor, size: int) -> Tensor:
    """[B, 5] statistics of latents with `size` elements a sample -> [B] weights, in the dtype of `stats`."""
    with torch.autocast(stats.device.type, enabled=False):
        return _omega(network, stats, size)


def _omega(network: Network, stats: Tensor, size: int) -> Tensor:
    w = unpack(network.weights.to(stats.dtype), network.embedding.shape[1])

    def dense(name: str, h: Tensor) -> Tensor:
        h = F.linear(h, w[f"{name}.weight"], w[f"{name}.bias"])
        return F.layer_norm(h, h.shape[-1:], w[f"{name}.gain"], w[f"{name}.shift"], NORM_EPS)

    log_norms, cosine, log_times = stats.split([2, 1, 2], dim=1)
    # Norms become root mean squares, so that one network serves every resolution.
    state = torch.cat([log_norms - 0.5 * math.log(max(size, 1)), cosine], dim=1)
    remaining, dt = log_times.exp().unbind(1)

    time = F.silu(dense("time", fourier(torch.stack([1 - remaining, 1 - remaining + dt, dt], dim=1))))
    text = F.silu(dense("text", network.embedding.to(stats.dtype))).expand(len(stats), -1)
    geometry = F.silu(dense("stats", torch.cat([state if network.sees_state else state * 0, log_times], dim=1)))
    h = F.silu(dense("trunk", torch.cat([time, text, geometry], dim=1)))
    for i in range(RESIDUAL_BLOCKS):
        h = F.silu(h + dense(f"block{i}.outer", F.silu(dense(f"block{i}.inner", h))))  # Eq. 28
    return F.softplus(F.linear(h, w["head.weight"], w["head.bias"])).squeeze(1)
