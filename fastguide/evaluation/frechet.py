"""The Frechet distance between Gaussians fitted to two sets of features."""

import torch
from torch import Tensor


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of [N, D] features, in fp64."""
    features = features.double()
    return features.mean(0), torch.atleast_2d(features.T.cov())


def matrix_root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt() @ vectors.T


def frechet_distance(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> Tensor:
    """The squared distance, as FID reports it, between two (mean, covariance) pairs."""
    root = matrix_root(theirs[1])
    overlap = torch.linalg.eigvalsh(root @ ours[1] @ root).clamp(min=0).sqrt().sum()
    return (ours[0] - theirs[0]).square().sum() + ours[1].trace() + theirs[1].trace() - 2 * overlap
