"""Latents by frequency band. A model's response to noise that a sampler adds is close to a filter over space.

A band is a ring of the 2-D cosine transform, for a group of principal channels. Latents that are a sequence of tokens
have only the groups.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

RING_EDGES = 0.05 * 1.6 ** np.arange(7)  # in half cycles for each element, so that they hold at any resolution
GROUP_EDGES = (1, 4, 16)  # among the principal channels
RINGS, GROUPS = len(RING_EDGES) + 1, len(GROUP_EDGES) + 1
BANDS = RINGS * GROUPS


def as_planes(latent: Tensor) -> Tensor:
    """[B, C, M, H, W], from [B, C, ..., H, W], from tokens [B, M, C], or from [B, M]."""
    if latent.ndim >= 4:
        return latent.reshape(*latent.shape[:2], -1, *latent.shape[-2:])
    return latent.reshape(len(latent), -1, latent.shape[2] if latent.ndim == 3 else 1).mT[..., None, None]


def groups(channels: int) -> NDArray[np.intp]:
    return np.searchsorted(GROUP_EDGES, np.arange(channels), "right")


def _cosines(size: int, device: torch.device) -> Tensor:
    index = torch.arange(size, dtype=torch.float32, device=device)
    basis = torch.cos(math.pi / size * index[:, None] * (index + 0.5))
    return basis / torch.linalg.vector_norm(basis, dim=1, keepdim=True)


class Spectrum:
    """The orthonormal transform between latents like `like` and their [B, C, M, H, W] fp32 coefficients.

    `basis` is [C, C], with a principal channel in each row. Without it the channels stay as they are.
    """

    def __init__(self, like: Tensor, basis: Tensor | None = None) -> None:
        self.shape, (*_, height, width) = like.shape, as_planes(like).shape
        self.down, self.across, self.basis = _cosines(height, like.device), _cosines(width, like.device), basis
        frequencies = np.hypot(np.arange(height)[:, None] / height, np.arange(width) / width)
        self.rings = np.searchsorted(RING_EDGES, frequencies)  # [H, W]

    def of(self, latent: Tensor) -> Tensor:
        with torch.autocast(latent.device.type, enabled=False):
            planes = self.down @ as_planes(latent).float() @ self.across.T
            return planes if self.basis is None else (self.basis @ planes.flatten(2)).view_as(planes)

    def back(self, coefficients: Tensor) -> Tensor:
        with torch.autocast(coefficients.device.type, enabled=False):
            planes = self.down.T @ coefficients @ self.across
            channels = planes.flatten(2) if self.basis is None else self.basis.T @ planes.flatten(2)
        return (channels if len(self.shape) >= 4 else channels.mT).reshape(self.shape)
