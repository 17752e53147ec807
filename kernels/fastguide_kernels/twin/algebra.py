"""Per-sample arithmetic on [B, ...] tensors, with as few passes and allocations as PyTorch allows."""

import torch
from torch import Tensor

from fastguide_kernels.operands import Scalar

# From these sizes a call to BLAS for each sample beats multiplying and summing, which needs a temporary.
LONG_SAMPLE = 1 << 14
LARGE_BATCH = 1 << 18


def rows(latent: Tensor) -> Tensor:
    return latent.flatten(1) if latent.ndim > 1 else latent[:, None]


def favours_blas(matrix: Tensor) -> bool:
    eager_cpu = matrix.is_cpu and not torch.compiler.is_compiling()
    return eager_cpu and matrix.shape[1] >= LONG_SAMPLE and matrix.numel() >= LARGE_BATCH


def norm(matrix: Tensor) -> Tensor:
    """[B] norms. On a CPU, `vector_norm` loses digits over millions of elements."""
    return dot(matrix, matrix).sqrt() if favours_blas(matrix) else torch.linalg.vector_norm(matrix, dim=1)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """[B] inner products. No matrix product is used, since autocast and TF32 would lower its precision."""
    a, b = rows(a), rows(b)
    if favours_blas(a):
        return torch.stack([torch.dot(p, q) for p, q in zip(a, b, strict=True)])
    return (a * b).sum(1)


def add_scaled(a: Tensor, scale: Scalar, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a + scale * b, with one scale or one for each sample."""
    if isinstance(scale, Tensor):
        return torch.addcmul(a, scale.to(b.dtype).reshape(-1, *[1] * (b.ndim - 1)), b, out=out)
    return torch.add(a, b, alpha=scale, out=out)
