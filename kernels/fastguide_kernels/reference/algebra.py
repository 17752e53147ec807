"""Per-sample arithmetic on [B, ...] tensors."""

import math

import torch
from torch import Tensor

from fastguide_kernels.operands import Scalar


def rows(latent: Tensor) -> Tensor:
    return latent.reshape(latent.shape[0], math.prod(latent.shape[1:]))


def dot(a: Tensor, b: Tensor) -> Tensor:
    """[B] inner products. No matrix product is used, since autocast and TF32 would lower its precision."""
    return (rows(a) * rows(b)).sum(1)


def column(scale: Tensor, like: Tensor) -> Tensor:
    return scale.to(like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def scaled(scale: Scalar, a: Tensor) -> Tensor:
    """scale * a, with one scale or one for each sample."""
    if isinstance(scale, Tensor):
        return a * column(scale, a)
    return a if scale == 1 else a * scale


def add_scaled(a: Tensor, scale: Scalar, b: Tensor) -> Tensor:
    """a + scale * b, with one scale or one for each sample."""
    return torch.addcmul(a, column(scale, b), b) if isinstance(scale, Tensor) else torch.add(a, b, alpha=scale)
