"""`launch.step` and `launch.stats` in PyTorch."""

import math

import torch
from torch import Tensor

from fastguide_kernels.operands import TINY, Network, Rule, Scalar
from fastguide_kernels.twin import network
from fastguide_kernels.twin.algebra import add_scaled, dot
from fastguide_kernels.twin.rules import RULES


def _difference(a: Scalar, b: Scalar) -> Scalar:
    """a - b in fp64 where the device has it: rounding a number to a tensor's fp32 first would swamp a tiny step."""
    a, b = (v.double() if isinstance(v, Tensor) and not v.is_mps else v for v in (a, b))
    return a - b


def _log_times(start: Scalar, end: Scalar, sigmas: bool, like: Tensor) -> Tensor:
    """log(1 - s) and log(t - s), as [B, 2]."""
    if not (isinstance(start, Tensor) or isinstance(end, Tensor)):
        spans = (start, start - end) if sigmas else (1 - start, end - start)
        return torch.stack([like.new_full((len(like),), math.log(span)) for span in spans], dim=1)
    remaining = start if sigmas else 1 - start
    step = _difference(start, end) if sigmas else _difference(end, start)
    return torch.stack([(like.new_zeros(len(like)) + span).float() for span in (remaining, step)], dim=1).log()


@torch.no_grad()
def _stats(x: Tensor, cond: Tensor, delta: Tensor, start: Scalar, end: Scalar, sigmas: bool) -> Tensor:
    x, cond, delta = x.contiguous(), cond.contiguous(), delta.contiguous()
    norms = (torch.stack([dot(cond, cond), dot(delta, delta), dot(x, x)], dim=1) + TINY).sqrt()
    cosine = dot(x, delta) / (norms[:, 1] * norms[:, 2])
    return torch.cat(
        [norms[:, :2].log(), (-cosine if sigmas else cosine)[:, None], _log_times(start, end, sigmas, x)], 1
    )


def stats(x: Tensor, v_cond: Tensor, v_uncond: Tensor, start: Scalar, end: Scalar, sigmas: bool) -> Tensor:
    cond = v_cond.detach().float()
    return _stats(x.float(), cond, cond - v_uncond.detach(), start, end, sigmas)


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
    state, cond = x.float(), v_cond.float()
    buffer = None if traced else torch.empty_like(state)
    delta = torch.sub(cond, v_uncond, out=buffer)

    geometry = None
    if isinstance(omega, Network):
        geometry = _stats(state, cond, delta, start, end, sigmas)
        omega = network.omega(omega, geometry, math.prod(x.shape[1:]))
    elif with_stats:
        geometry = _stats(state, cond, delta, start, end, sigmas)
    weight = (omega.float() if isinstance(omega, Tensor) else omega) + offset

    if rule is None:
        velocity = add_scaled(cond, weight, delta, buffer)  # Eq. 6
    else:
        weight, extra, base = RULES[rule.name](cond, v_uncond.float(), delta, weight, rule)
        velocity = add_scaled(add_scaled(cond, weight, delta, buffer), extra, base, buffer)
    result = add_scaled(state, _difference(end, start), velocity, buffer)  # Eq. 4
    return result.to(x.dtype), geometry if with_stats else None
