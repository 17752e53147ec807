"""The guidance network of appendix C as a schedule. Its layers are in `fastguide_kernels.twin.network`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from fastguide.schedules.base import WEIGHTS_FILE, Provenance, Schedule
from fastguide_kernels.operands import Network
from fastguide_kernels.twin import network

MAX_EMBEDDING_DIM = 65_536


class LearnedSchedule(nn.Module, Schedule, kind="learned"):
    """omega(x_s, s, t, c), which starts as the constant `initial_omega`.

    With `sees_state=False` it is omega(s, t, c): the three statistics of x_s are hidden (table 3).
    """

    def __init__(self, embedding_dim: int, *, sees_state: bool = True, initial_omega: float = 1.0) -> None:
        super().__init__()
        if type(embedding_dim) is not int or not 1 <= embedding_dim <= MAX_EMBEDDING_DIM:
            raise ValueError(
                f"embedding_dim must be a whole number from 1 to {MAX_EMBEDDING_DIM}, got {embedding_dim!r}"
            )
        if not 0 < initial_omega < math.inf:
            raise ValueError(f"initial_omega must be positive, as a softplus is, got {initial_omega}")
        self.embedding_dim, self.sees_state = embedding_dim, bool(sees_state)
        flat = torch.zeros(sum(math.prod(shape) for shape in network.layout(embedding_dim).values()))
        for name, tensor in network.unpack(flat, embedding_dim).items():
            if name == "head.bias":
                tensor.fill_(initial_omega + math.log(-math.expm1(-initial_omega)))  # the inverse of softplus
            elif name.endswith(".gain"):
                tensor.fill_(1.0)
            elif name.endswith(".weight") and name != "head.weight":
                tensor.uniform_(-1, 1).div_(math.sqrt(tensor.shape[1]))
        self.weights = nn.Parameter(flat)

    def forward(self, stats: Tensor, embedding: Tensor, size: int) -> Tensor:
        """[B] weights from the [B, 5] `geometric_stats` of latents that have `size` elements a sample."""
        return network.omega(Network(self.weights, embedding, self.sees_state), stats, size)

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
        return BoundSchedule(self, embedding)

    def head(self) -> Tensor:
        """A view of the last layer's weights."""
        return network.unpack(self.weights.detach(), self.embedding_dim)["head.weight"]

    def arguments(self) -> dict[str, Any]:
        return {"embedding_dim": self.embedding_dim, "sees_state": self.sees_state}

    def tensors(self) -> dict[str, Tensor]:
        views = network.unpack(self.weights.detach().float().cpu(), self.embedding_dim)
        return {name: view.clone() for name, view in views.items()}

    @classmethod
    def restore(cls, arguments: dict[str, Any], folder: Path, provenance: Provenance) -> Self:
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random stream
            schedule = cls(**arguments)
        try:
            tensors = safetensors.torch.load_file(folder / WEIGHTS_FILE)
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise ValueError(f"{WEIGHTS_FILE} is missing, truncated or not safetensors ({error})") from error
        shapes = network.layout(schedule.embedding_dim)
        if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
            raise ValueError(f"the tensors in {WEIGHTS_FILE} are not those of the network that it describes")
        schedule.weights.detach().copy_(torch.cat([tensors[name].flatten() for name in shapes]))
        if not schedule.weights.isfinite().all():
            raise ValueError(f"{WEIGHTS_FILE} holds NaN or infinite weights")
        schedule.provenance = provenance
        return schedule.requires_grad_(False)


@dataclass(frozen=True, eq=False)
class BoundSchedule:
    """A learned schedule and its prompts. It keeps nothing derived from the weights, so it cannot go stale."""

    schedule: LearnedSchedule
    embedding: Tensor

    def operand(self, x: Tensor) -> Network:
        """The network as the back ends take it, for a step on `x`."""
        schedule, embedding = self.schedule, self.embedding
        weights = schedule.weights
        if embedding.shape[0] != x.shape[0] and embedding.shape[0] != 1:
            raise ValueError(
                f"omega is bound to {len(embedding)} prompts but x has {len(x)} samples: bind one for each"
            )
        if not weights.device == embedding.device == x.device:
            raise ValueError(
                f"the schedule is on {weights.device}, its embedding on {embedding.device} and x on {x.device}: "
                "move them to one device"
            )
        return Network(weights, embedding.contiguous(), schedule.sees_state)
