"""The guidance network of appendix C as a schedule. Its layers are in `fastguide_kernels.reference.network`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastguide.schedules.network import NetworkSchedule, inverse_softplus
from fastguide_kernels.operands import Architecture, Convention, Network, Scalar
from fastguide_kernels.reference import network


class LearnedSchedule(NetworkSchedule, kind="learned"):
    """omega(x_s, s, t, c), which starts as the constant `initial_omega`.

    With `sees_state=False` it is omega(s, t, c): the three statistics of x_s are hidden (table 3).
    """

    def __init__(self, embedding_dim: int, *, sees_state: bool = True, initial_omega: float = 1.0) -> None:
        super().__init__(embedding_dim)
        self._build(Architecture(embedding_dim, bool(sees_state)), initial_omega)

    def _build(self, architecture: Architecture, initial_omega: float) -> None:
        self.architecture = architecture
        self.weights = nn.Parameter(torch.zeros(sum(map(math.prod, network.layout(architecture).values()))))
        for name, tensor in self.views().items():
            if name == "head.bias":
                tensor.fill_(inverse_softplus(initial_omega))
            elif name.endswith(".gain"):
                tensor.fill_(1.0)
            elif name.endswith(".weight") and name != "head.weight":
                tensor.uniform_(-1, 1).div_(math.sqrt(tensor.shape[1]))

    def forward(self, stats: Tensor, condition: Tensor, size: int) -> Tensor:
        """[B] weights from the [B, 5] `geometric_stats` of latents that have `size` elements a sample."""
        return network.omega(Network(self.weights, condition, self.architecture), stats, size)

    def weight(self, x: Tensor, stats: Tensor, condition: Tensor) -> Tensor:
        return self(stats, condition, math.prod(x.shape[1:]))

    def operand(self, x: Tensor, start: Scalar, end: Scalar, convention: Convention, condition: Tensor) -> Network:
        weights = self.weights
        if not weights.device == condition.device == x.device:
            raise ValueError(
                f"the schedule is on {weights.device}, its embedding on {condition.device} and x on {x.device}: "
                "move them to one device"
            )
        return Network(weights.contiguous(), condition.contiguous(), self.architecture)

    def views(self) -> dict[str, Tensor]:
        return network.unpack(self.weights.detach(), self.architecture)

    def head(self) -> Tensor:
        return self.weights.detach()[self.views()["head.weight"].storage_offset() - self.weights.storage_offset() :]

    def arguments(self) -> dict[str, Any]:
        return {"embedding_dim": self.embedding_dim, "sees_state": self.architecture.sees_state}
