"""The five statistics in PyTorch."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastguide_kernels.operands import TINY, Scalar
from fastguide_kernels.twin.algebra import dot, favours_blas, norm, rows

# Up to this batch on a CPU the statistics are finished in Python. A dozen operations on tiny tensors would cost as
# much as all the passes over one image.
FEW_SAMPLES = 16


def difference(a: Scalar, b: Scalar) -> Scalar:
    """a - b in fp64 where the device has it: rounding a number to a tensor's fp32 first would swamp a tiny step."""
    a, b = (v.double() if isinstance(v, Tensor) and not v.is_mps else v for v in (a, b))
    return a - b


def _spans(start: Scalar, end: Scalar, sigmas: bool) -> tuple[Scalar, Scalar]:
    """The paper's 1 - s and t - s."""
    return (start, difference(start, end)) if sigmas else (1 - start, difference(end, start))


def _finish(sums: Sequence[Any], spans: Sequence[Any], sigmas: bool, log: Callable[[Any], Any]) -> list[Any]:
    cond_norm, delta_norm, x_norm = ((norm * norm + TINY) ** 0.5 for norm in sums[:3])
    cosine = sums[3] / (delta_norm * x_norm)
    return [log(cond_norm), log(delta_norm), -cosine if sigmas else cosine, log(spans[0]), log(spans[1])]


def of_sums(sums: Sequence[Tensor], start: Scalar, end: Scalar, sigmas: bool) -> Tensor:
    """From |cond|, |delta|, |x| and <x, delta>, each [B]."""
    spans = [(torch.zeros_like(sums[0]) + span).float() for span in _spans(start, end, sigmas)]
    return torch.stack(_finish(sums, spans, sigmas, torch.log), dim=1).detach()


def of_delta(x: Tensor, cond: Tensor, delta: Tensor, start: Scalar, end: Scalar, sigmas: bool) -> Tensor:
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
            return of_sums(sums, start, end, sigmas)
        samples = zip(*(value.tolist() for value in sums), strict=True)
    return x.new_tensor([_finish(sample, spans, sigmas, math.log) for sample in samples])
