"""What the schedules that are neural networks share: binding to prompts, and weights on disk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from fastguide.schedules.base import WEIGHTS_FILE, Provenance, Schedule
from fastguide_kernels.operands import Convention, Network, Scalar

MAX_EMBEDDING_DIM = 65_536


def inverse_softplus(omega: float) -> float:
    if not 0 < omega < math.inf:
        raise ValueError(f"initial_omega must be positive, as a softplus is, got {omega}")
    return omega + math.log(-math.expm1(-omega))


class NetworkSchedule(nn.Module, Schedule):
    __repr__ = Schedule.__repr__  # and not the list of layers

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        if type(embedding_dim) is not int or not 1 <= embedding_dim <= MAX_EMBEDDING_DIM:
            raise ValueError(
                f"embedding_dim must be a whole number from 1 to {MAX_EMBEDDING_DIM}, got {embedding_dim!r}"
            )
        self.embedding_dim = embedding_dim

    def bind(self, embedding: Tensor) -> "BoundSchedule":
        """The schedule for these prompts, [B, E] or [1, E], to pass as `omega=`. It follows later weight changes."""
        if not isinstance(embedding, Tensor) or not embedding.is_floating_point():
            raise TypeError(
                f"embedding must be a floating-point tensor, got {getattr(embedding, 'dtype', embedding)!r}"
            )
        if embedding.ndim != 2 or embedding.shape[1] != self.embedding_dim:
            raise ValueError(
                f"embedding has shape {tuple(embedding.shape)}, but this schedule takes [B, {self.embedding_dim}]: "
                "use the text encoder that it was trained with"
            )
        return BoundSchedule(self, self.condition(embedding))

    def condition(self, embedding: Tensor) -> Tensor:
        """What the network takes for these prompts. It may not depend on any weight."""
        return embedding

    def weight(self, x: Tensor, stats: Tensor, condition: Tensor) -> Tensor:
        """[B] weights for the latents `x`, whose `geometric_stats` are `stats`."""
        raise NotImplementedError

    def operand(
        self, x: Tensor, start: Scalar, end: Scalar, convention: Convention, condition: Tensor
    ) -> Network | Tensor:
        """What the back ends take as the weight of a step."""
        raise NotImplementedError

    def gates(self, condition: Tensor, times: Tensor) -> Tensor | None:
        """For [steps, 2] pairs (s, t): a [steps, B] tensor that is zero where the weight will be. None if nowhere."""
        return None

    def head(self) -> Tensor:
        """A view of the last layer's weights."""
        raise NotImplementedError

    def views(self) -> dict[str, Tensor]:
        """The live tensors, under the names that they are saved with."""
        return self.state_dict()

    def tensors(self) -> dict[str, Tensor]:
        return {name: view.to("cpu", torch.float32, copy=True) for name, view in self.views().items()}

    @classmethod
    def restore(cls, arguments: dict[str, Any], folder: Path, provenance: Provenance) -> Self:
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random stream
            schedule = cls(**arguments)
        try:
            tensors = safetensors.torch.load_file(folder / WEIGHTS_FILE)
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise ValueError(f"{WEIGHTS_FILE} is missing, truncated or not safetensors ({error})") from error
        views = schedule.views()
        if {name: t.shape for name, t in tensors.items()} != {name: view.shape for name, view in views.items()}:
            raise ValueError(f"the tensors in {WEIGHTS_FILE} are not those of the network that it describes")
        if not all(view.copy_(tensors[name]).isfinite().all() for name, view in views.items()):
            raise ValueError(f"{WEIGHTS_FILE} holds NaN or infinite weights")
        schedule.provenance = provenance
        return schedule.requires_grad_(False)


@dataclass(frozen=True, eq=False)
class BoundSchedule:
    """A learned schedule and its prompts. It keeps nothing derived from the weights, so it cannot go stale."""

    schedule: NetworkSchedule
    condition: Tensor

    def operand(self, x: Tensor, start: Scalar, end: Scalar, convention: Convention) -> Network | Tensor:
        prompts = self.condition.shape[0]
        if prompts != x.shape[0] and prompts != 1:
            raise ValueError(f"omega is bound to {prompts} prompts but x has {len(x)} samples: bind one for each")
        return self.schedule.operand(x, start, end, convention, self.condition)

    def weight(self, x: Tensor, stats: Tensor) -> Tensor:
        return self.schedule.weight(x, stats, self.condition)

    def gates(self, spans: Sequence[tuple[float, float]]) -> Tensor | None:
        return self.schedule.gates(self.condition, torch.tensor(spans, device=self.condition.device))
