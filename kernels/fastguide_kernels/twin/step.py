"""`launch.step` and `launch.stats` in PyTorch."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastguide_kernels.operands import Network, Rule, Scalar
from fastguide_kernels.twin import network
from fastguide_kernels.twin.algebra import add_scaled, dot, rows
from fastguide_kernels.twin.rules import RULES
from fastguide_kernels.twin.stats import difference, of_delta, of_sums

# Larger latents go through a CPU in tiles. Whole, each temporary would be fresh memory from the system, and its page
# faults would cost more than the arithmetic.
TILE = 1 << 19
LARGE = 4 * TILE


def _shared(value: Scalar) -> bool:
    return not isinstance(value, Tensor) or value.ndim == 0


def stats(x: Tensor, v_cond: Tensor, v_uncond: Tensor, start: Scalar, end: Scalar, sigmas: bool) -> Tensor:
    cond = v_cond.detach().float()
    return of_delta(x.float(), cond, cond - v_uncond.detach(), start, end, sigmas)


def step(
    x: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor,
    omega: Scalar | Network,
    offset: float,
    start: Scalar,
    end: Scalar,
    sigmas: bool,
    rule: Rule | None,
    with_stats: bool,
    traced: bool,
) -> tuple[Tensor, Tensor | None]:
    """Unless autograd or a compiler has `traced` the call, one buffer serves as delta, velocity and result."""
    tiled = not traced and x.is_cpu and x.numel() > LARGE and rule is None
    if tiled and all(latent.is_contiguous() for latent in (x, v_cond, v_uncond)):
        return _tiled_step(x, v_cond, v_uncond, omega, offset, start, end, sigmas, with_stats)
    state, cond = x.float(), v_cond.float()
    buffer = None if traced else torch.empty_like(state)
    if rule is None and not (with_stats or traced) and isinstance(omega, float):  # eq. 6 needs no pass for delta
        velocity = cond if v_uncond is v_cond else torch.lerp(v_uncond.float(), cond, 1 + (omega + offset), out=buffer)
        return add_scaled(state, difference(end, start), velocity, buffer).to(x.dtype), None
    delta = torch.sub(cond, v_uncond, out=buffer)

    geometry = None
    if isinstance(omega, Network):
        geometry = of_delta(state, cond, delta, start, end, sigmas)
        omega = network.omega(omega, geometry, math.prod(x.shape[1:]), _shared(start) and _shared(end))
    elif with_stats:
        geometry = of_delta(state, cond, delta, start, end, sigmas)
    weight = (omega.float() if isinstance(omega, Tensor) else omega) + offset

    if rule is None:
        velocity = add_scaled(cond, weight, delta, buffer)  # Eq. 6
    else:
        weight, extra, base = RULES[rule.name](cond, v_uncond.float(), delta, weight, rule)
        velocity = add_scaled(add_scaled(cond, weight, delta, buffer), extra, base, buffer)
    result = add_scaled(state, difference(end, start), velocity, buffer)  # Eq. 4
    return result.to(x.dtype), geometry if with_stats else None


def _tiles(*latents: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
    """Each tile's samples and columns, and its x, cond and delta in fp32."""
    batch, size = rows(latents[0]).shape
    height, width = max(1, TILE // size), min(size, TILE)
    buffers = latents[0].new_empty((3, height, width), dtype=torch.float32)
    for top, left in itertools.product(range(0, batch, height), range(0, size, width)):
        where = slice(top, top + height), slice(left, left + width)
        x, cond, uncond = (rows(latent)[where] for latent in latents)
        spare = buffers[:, : x.shape[0], : x.shape[1]]
        x, cond, uncond = (
            v if v.dtype == torch.float32 else b.copy_(v) for v, b in zip((x, cond, uncond), spare, strict=True)
        )
        yield *where, x, cond, torch.sub(cond, uncond, out=spare[2])


def _tiled_step(
    x: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor,
    omega: Scalar | Network,
    offset: float,
    start: Scalar,
    end: Scalar,
    sigmas: bool,
    with_stats: bool,
) -> tuple[Tensor, Tensor | None]:
    out, sums = torch.empty_like(x), x.new_zeros((4, len(x)), dtype=torch.float32)

    def add_sums(samples: slice, state: Tensor, cond: Tensor, delta: Tensor) -> None:
        sums[:, samples] += torch.stack([dot(cond, cond), dot(delta, delta), dot(state, state), dot(state, delta)])

    def finish() -> Tensor:
        return of_sums([*sums[:3].sqrt(), sums[3]], start, end, sigmas)

    summing = with_stats
    if isinstance(omega, Network):
        for samples, _, *tile in _tiles(x, v_cond, v_uncond):
            add_sums(samples, *tile)
        omega, summing = network.omega(omega, finish(), rows(x).shape[1]), False
    scales = (omega.float() if isinstance(omega, Tensor) else omega) + offset, difference(end, start)
    for samples, columns, state, cond, delta in _tiles(x, v_cond, v_uncond):
        if summing:
            add_sums(samples, state, cond, delta)
        weight, dt = (scale.expand(len(x))[samples] if isinstance(scale, Tensor) else scale for scale in scales)
        velocity, target = add_scaled(cond, weight, delta, delta), rows(out)[samples, columns]
        if x.dtype == torch.float32:
            add_scaled(state, dt, velocity, target)
        else:
            target.copy_(add_scaled(state, dt, velocity, velocity))
    return out, finish() if with_stats else None
