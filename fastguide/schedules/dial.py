"""The schedule of the rollout objective: the guidance network with a strength dial and a window in time."""

import copy
import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.schedules.base import checked_strength
from fastguide.schedules.learned import LearnedSchedule
from fastguide.schedules.network import NetworkSchedule
from fastguide_kernels.operands import Architecture, Network
from fastguide_kernels.reference import network

KNOTS = 4


def hats(k: float) -> list[float]:
    """The strength as weights on evenly spaced knots."""
    return [max(0.0, 1 - abs(k * (KNOTS - 1) - knot)) for knot in range(KNOTS)]


class DialSchedule(LearnedSchedule, kind="dial"):
    """Guides only inside a window of time, whose place it chooses from the prompt and the strength.

    `window` is its length, as a share of the steps on a time grid with this `shift`. The network does not see the
    length of a step, so one schedule serves any number of them.
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        window: float,
        shift: float = 1.0,
        strength: float = 0.5,
        sees_state: bool = True,
        initial_omega: float = 1.0,
    ) -> None:
        NetworkSchedule.__init__(self, embedding_dim)
        if not (0 < window <= 1 and 0 < shift < math.inf):
            raise ValueError(f"window must lie in (0, 1] and shift be positive, got {window} and {shift}")
        self.strength = checked_strength(strength)
        self._build(Architecture(embedding_dim + KNOTS, bool(sees_state), float(window), float(shift)), initial_omega)

    def at_strength(self, k: float) -> Self:
        """The same weights, from closest to the data (0) to closest to the prompt (1)."""
        turned = copy.copy(self)
        turned.strength = checked_strength(k)
        return turned

    def condition(self, embedding: Tensor) -> Tensor:
        """The prompt and the strength at equal norms, so that neither drowns the other at any width."""
        prompt = F.normalize(embedding.float())
        dial = [prompt.new_full((len(prompt), 1), weight) for weight in hats(self.strength)]
        return torch.cat([prompt, *dial], dim=1) * math.sqrt(self.embedding_dim)

    def gates(self, condition: Tensor, times: Tensor) -> Tensor:
        return network.gates(Network(self.weights.detach(), condition, self.architecture), times[:, :1], times[:, 1:])

    def arguments(self) -> dict[str, Any]:
        own = {"window": self.architecture.window, "shift": self.architecture.shift, "strength": self.strength}
        return super().arguments() | own
