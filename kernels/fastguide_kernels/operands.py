"""What the kernels and their twins take besides latents."""

from typing import NamedTuple

from torch import Tensor

# A host number, or a 0-d or [B] tensor on the latents' device.
Scalar = float | Tensor

# Added to each squared norm, so that a zero vector has a finite log and a zero cosine while a NaN stays a NaN.
TINY = 1e-30
# diffusers adds this to |v_uncond|^2 in CFG-Zero*.
ZERO_STAR_EPS = 1e-8

# The guidance network of appendix C.
WIDTH = 256
STATS_WIDTH = 128
FOURIER_WIDTH = 256
FOURIER_PERIOD = 10_000.0
# Times span [0, 1], where the standard frequencies (at most 1) would all be nearly straight lines.
FOURIER_SCALE = 10.0
RESIDUAL_BLOCKS = 2
NORM_EPS = 1e-5


class Rule(NamedTuple):
    """A guidance rule as the back ends see it: "rescale" (phi), "zero_star", or "apg" (eta, norm threshold)."""

    name: str
    first: float = 0.0
    second: float = 0.0


class Architecture(NamedTuple):
    """What tells one guidance network from another."""

    embedding_dim: int
    sees_state: bool = True  # False hides the three statistics of x_s (table 3)
    # Above zero, the network is blind to t - s, and guides only in a window that is this share of a time grid long.
    window: float = 0.0
    shift: float = 1.0  # of that grid


class Network(NamedTuple):
    """The guidance network with its prompts."""

    weights: Tensor  # flat, in the order of `twin.network.layout`
    embedding: Tensor  # [B, E] or [1, E], contiguous
    architecture: Architecture
