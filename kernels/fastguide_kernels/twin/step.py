"""`launch.step` and `launch.stats` in PyTorch."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastguide_kernels.operands import TINY, Network, Rule, Scalar
from fastguide_kernels.twin import network
from fastguide_kernels.twin.algebra import add_scaled, dot, favours_blas, norm, rows
from fastguide_kernels.twin.rules import RULES

# Up to this batch on a CPU the statistics are finished in Python. A dozen operations on tiny tensors would cost as
# much as all the passes over one image.
FEW_SAMPLES = 16


def _difference(a: Scalar, b: Scalar) -> Scalar:
    """a - b in fp64 where the device has it: rounding a number to a tensor's fp32 first would swamp a tiny step."""
    a, b = (v.double() if isinstance(v, Tensor) and not v.is_mps else v for v in (a, b))
    return a - b


def _spans(start: Scalar, end: Scalar, sigmas: bool) -> tuple[Scalar, Scalar]:
    """The paper's 1 - s and t - s."""
    return (start, _difference(start, end)) if sigmas else (1 - start, _difference(end, start))


def _finish(sums: Sequence[Any], spans: Sequence[Any], sigmas: bool, log: Callable[[Any], Any]) -> list[Any]:
    cond_norm, delta_norm, x_norm = ((norm * norm + TINY) ** 0.5 for norm in sums[:3])
    cosine = sums[3] / (delta_norm * x_norm)
    return [log(cond_norm), log(delta_norm), -cosine if sigmas else cosine, log(spans[0]), log(spans[1])]


def _stats(x: Tensor, cond: Tensor, delta: Tensor, start: Scalar, end: Scalar, sigmas: bool) -> Tensor:
    x, cond, delta = rows(x), rows(cond), rows(delta)
    spans = _spans(start, end, sigmas)
    on_host = x.is_cpu and 0 < x.shape[0] <= FEW_SAMPLES and not isinstance(spans[1], Tensor)
    if on_host and favours_blas(x):
        samples: Iterable[Sequence[float]] = (
            (c.dot(c).item() ** 0.5, d.dot(d).item() ** 0.5, v.dot(v).item() ** 0.5, v.dot(d).item())
            for v, c, d in zip(x.unbind(), cond.unbind(), delta.unbind(), strict=True)
        )
    else:
        sums = norm(cond), norm(delta), norm(x), dot(x, delta)
        if not on_host:
            zero = torch.zeros_like(sums[0])
            stats = _finish(sums, [(zero + span).float() for span in spans], sigmas, torch.log)
            return torch.stack(stats, dim=1).detach()
        samples = zip(*(value.tolist() for value in sums), strict=True)
    return x.new_tensor([_finish(sample, spans, sigmas, math.log) for sample in samples])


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
