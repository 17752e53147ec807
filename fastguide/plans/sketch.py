"""A fixed sample of a latent's elements. Inner products need no more, at any resolution."""

import numpy as np
import torch
from torch import Tensor

from fastguide.plans import bands
from fastguide.plans.course import Array

SIZE = 1 << 16  # elements, over the whole batch
LEAST_FOR_A_SAMPLE = 256


class Sketch:
    """If `banded`, it samples cosine coefficients, as many from each ring and in all channels."""

    def __init__(self, like: Tensor, banded: bool) -> None:
        self.spectrum, self.channels, size = bands.Spectrum(like) if banded else None, 1, like[0].numel()
        rings = np.zeros(size, np.int8)
        if self.spectrum:
            _, self.channels, frames, *_ = bands.as_planes(like).shape
            rings = np.tile(self.spectrum.rings.ravel(), frames)
        counts, rng = np.bincount(rings), np.random.default_rng(0)
        most = max(max(SIZE // len(like), LEAST_FOR_A_SAMPLE) // (self.channels * int((counts > 0).sum())), 4)
        drawn = [
            rng.choice(np.flatnonzero(rings == ring), min(most, int(n)), replace=False) for ring, n in enumerate(counts)
        ]
        chosen = np.sort(np.concatenate(drawn))
        self.places, rings = torch.from_numpy(chosen).to(like.device, non_blocking=like.is_cuda), rings[chosen]
        self.shares = counts[rings] / np.bincount(rings)[rings] / size  # of the latent, that each place stands for
        self.band_of = bands.groups(self.channels)[:, None] * bands.RINGS + rings
        self.elements = np.bincount(self.band_of.ravel(), minlength=bands.BANDS if banded else 1).astype(float)

    def of(self, latent: Tensor) -> Tensor:
        """[B, C, K], in fp32."""
        values = self.spectrum.of(latent) if self.spectrum else latent
        return values.reshape(len(latent), self.channels, -1).index_select(2, self.places).float()

    def principal_channels(self, sketch: Array) -> Array:
        return np.linalg.eigh(np.einsum("bck,bdk,k->cd", sketch, sketch, self.shares))[1].T[::-1]

    def by_band(self, basis: Array, sketches: Array) -> list[Array]:
        """[..., C, K] as [..., elements] for each band, scaled so that inner products are means over the latent."""
        scaled = basis @ sketches * np.sqrt(self.shares)
        return [scaled[..., self.band_of == band] for band in range(len(self.elements))]
