"""Per-sample arithmetic on [B, ...] tensors, with as few passes and allocations as PyTorch allows."""

import torch
from torch import Tensor

from fastguide_kernels.operands import Scalar

# From this size a call to BLAS for each sample beats multiplying and summing, which needs a temporary.
LONG_SAMPLE = 16_384


def rows(latent: Tensor) -> Tensor:
    return latent.flatten(1) if latent.ndim > 1 else latent[:, None]


def dot(a: Tensor, b: Tensor) -> Tensor:
    """[B] inner products. No matrix product is used, since autocast and TF32 would lower its precision."""
    a, b = rows(a), rows(b)
    if a.is_cpu and not torch.compiler.is_compiling() and len(a) and a.shape[1] >= LONG_SAMPLE:
        return torch.stack([torch.dot(p, q) for p, q in zip(a, b, strict=True)])
    return (a * b).sum(1)


def add_scaled(a: Tensor, scale: Scalar, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a + scale * b, with one scale or one for each sample."""
    if isinstance(scale, Tensor):
        return torch.addcmul(a, scale.to(b.dtype).reshape(-1, *[1] * (b.ndim - 1)), b, out=out)
    return torch.add(a, b, alpha=scale, out=out)
