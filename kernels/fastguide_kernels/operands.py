"""All that a step takes, as one record that every back end receives.

velocity(p) = gain * (p + lean * x) / (1 - pole * s)            `Convention`, for each output p of the model
delta       = velocity(cond) - velocity(uncond)
guided      = velocity(cond) + omega * delta                    Eq. 6, or a `Rule`
result      = x + (t - s) * guided                              Eq. 4, or the `Mix` of a `Memory`
"""

from typing import NamedTuple

from torch import Tensor

# A host number, or a 0-d or [B] tensor on the latents' device.
Scalar = float | Tensor

# Added to each squared norm, so that a zero vector has a finite log and a zero cosine while a NaN stays a NaN.
TINY = 1e-30
# diffusers adds this to |v_uncond|^2 in CFG-Zero*.
ZERO_STAR_EPS = 1e-8
# A guided velocity's variance is a difference of fp32 sums. Below this share of them, it is only their rounding.
FLAT = 1e-5

MAX_HISTORY = 4
# How many sums a sample needs for its statistics, and for a rule.
GEOMETRY_SUMS, MOMENT_SUMS = 4, 5
CHECK_SUMS = 2  # see `Memory.forecast`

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

    weights: Tensor  # flat, in the order of `reference.network.layout`
    embedding: Tensor  # [B, E] or [1, E], contiguous
    architecture: Architecture


class Convention(NamedTuple):
    """The coefficients that turn the caller's times and model outputs into the paper's times and velocities.

    The back ends apply them, since doing so to a tensor beforehand would cost a launch or a pass.
    """

    origin: float = 0.0  # a time is origin + direction * (start or end)
    direction: float = 1.0
    gain: float = 1.0
    lean: float = 0.0
    pole: float = 0.0

    def time(self, given: Scalar) -> Scalar:
        return self.origin + self.direction * given


class Mix(NamedTuple):
    """The weights of x, of the guided velocity, and of each earlier velocity."""

    state: float
    velocity: float
    history: tuple[float, ...] = ()


class Memory(NamedTuple):
    """A linear combination in place of the Euler step."""

    mix: Mix
    history: tuple[Tensor, ...] = ()  # one for each weight in `mix.history`
    keep: Tensor | None = None  # receives the guided velocity, and may be one of `history`
    # A forecast of the guided velocity, as the weights of x and then of `history`. In place of statistics, the step
    # then gives [B, 2]: the squared norms of what the forecast missed, and of x. It takes no rule and no network.
    forecast: tuple[float, ...] = ()


class Operands(NamedTuple):
    """Latents are [B, ...], of one shape and on one device, with any strides and any of three dtypes."""

    x: Tensor | None  # None where the guided velocity alone is wanted
    cond: Tensor
    uncond: Tensor | None  # None makes delta zero
    omega: Scalar | Network
    offset: float  # added to omega, so that a tensor of guidance scales needs no launch of its own
    start: Scalar
    end: Scalar
    convention: Convention
    rule: Rule | None = None
    with_stats: bool = False
    out: Tensor | None = None  # it and `keep` either are an input or share no memory with one
    memory: Memory | None = None


# The gradients of cond, uncond and omega, of which a backward pass fills those that are given. The last is [B] fp32.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
