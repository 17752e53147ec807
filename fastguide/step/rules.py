"""Other ways to combine the two velocities. Each is `v_cond` at omega = 0."""

import math
from dataclasses import dataclass

from fastguide_kernels.operands import Rule


@dataclass(frozen=True)
class Rescale:
    """Moves the guided velocity's standard deviation back toward that of `v_cond`, by the fraction `phi`."""

    phi: float = 0.7

    def __post_init__(self) -> None:
        if not 0 <= self.phi <= 1:
            raise ValueError(f"phi must lie in [0, 1], got {self.phi}")

    def lower(self) -> Rule:
        return Rule("rescale", float(self.phi))


@dataclass(frozen=True)
class ZeroStar:
    """The optimised scale of CFG-Zero*: `v_uncond` is first scaled to the projection of `v_cond` on it."""

    def lower(self) -> Rule:
        return Rule("zero_star")


@dataclass(frozen=True)
class APG:
    """Adaptive projected guidance without momentum, with the defaults of diffusers' guider.

    The norm of `delta` is capped at `norm_threshold` (0 for no cap), and its part along `v_cond` is scaled by `eta`.
    """

    eta: float = 1.0
    norm_threshold: float = 15.0

    def __post_init__(self) -> None:
        if not math.isfinite(self.eta):
            raise ValueError(f"eta must be finite, got {self.eta}")
        if not 0 <= self.norm_threshold < math.inf:
            raise ValueError(f"norm_threshold must be finite and at least 0 (no cap), got {self.norm_threshold}")

    def lower(self) -> Rule:
        return Rule("apg", float(self.eta), float(self.norm_threshold))


GuidanceRule = Rescale | ZeroStar | APG


def check_rule(rule: object) -> None:
    if rule is not None and not isinstance(rule, (Rescale, ZeroStar, APG)):  # torch 2.9 compiles no union
        raise TypeError(f"rule must be fg.Rescale(...), fg.ZeroStar() or fg.APG(...), got {rule!r}")


def lowered(rule: GuidanceRule | None) -> Rule | None:
    """The rule as the back ends take it."""
    check_rule(rule)
    return None if rule is None else rule.lower()
