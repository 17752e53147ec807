"""The leading principal axes of some points, on which features are cheaper to fit and less noisy to compare."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Axes(NamedTuple):
    centre: Tensor  # [D]
    basis: Tensor  # [D, K]

    @classmethod
    def of(cls, points: Tensor, most: int, whitening: float = 0.0) -> Self:
        """Each axis is divided by its spread to the power `whitening`, and the points' mean square becomes one."""
        centred = points - (centre := points.mean(0))
        wide = centred.shape[1] > len(centred)  # then the [N, N] Gram matrix is the smaller one
        gram = centred @ centred.T if wide else centred.T @ centred
        values, vectors = torch.linalg.eigh(gram.cpu().nan_to_num(0, 0, 0))  # a NaN still shows in the result
        spreads, vectors = values.flip(0)[:most].clamp(min=0).sqrt().to(points), vectors.flip(1)[:, :most].to(points)
        spreads = spreads.clamp(min=1e-2 * float(spreads[0]) + 1e-12)
        basis = (centred.T @ vectors / spreads if wide else vectors) / spreads**whitening
        return cls(centre, basis / (centred @ basis).square().sum(1).mean().sqrt().clamp(min=1e-12))

    def __call__(self, points: Tensor) -> Tensor:
        return (points.float() - self.centre) @ self.basis
