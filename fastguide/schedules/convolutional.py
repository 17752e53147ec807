"""The generator of table 11, which reads the latents themselves. It runs in PyTorch, before the fused step."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.schedules.convnet import ConvNet
from fastguide.schedules.network import NetworkSchedule, inverse_softplus
from fastguide_kernels.operands import Convention, Scalar

MAX_SIDE = 4096
MAX_CHANNELS = 16_384


class ConvSchedule(NetworkSchedule, kind="convolutional"):
    def __init__(self, embedding_dim: int, latent_shape: Sequence[int], *, initial_omega: float = 1.0) -> None:
        super().__init__(embedding_dim)
        self.latent_shape = tuple(latent_shape)
        if not all(0 < n <= MAX_SIDE for n in latent_shape) or math.prod(latent_shape[:-2]) > MAX_CHANNELS:
            raise ValueError(f"latent_shape {self.latent_shape} is larger than any latent")
        self.net = ConvNet(self.latent_shape, embedding_dim)
        self.net.head.weight.detach().zero_()
        self.net.head.bias.detach().fill_(inverse_softplus(initial_omega))

    def forward(self, x: Tensor, s: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        if len(self.latent_shape) == 3 and x.shape[1:] == (
            math.prod(self.latent_shape[1:]) // 4,
            4 * self.latent_shape[0],
        ):
            x = F.fold(x.mT, self.latent_shape[1:], kernel_size=2, stride=2)  # Flux and Qwen-Image pack 2x2 patches
        if x.shape[1:] != self.latent_shape:
            raise ValueError(
                f"a convolutional schedule takes latents of shape {self.latent_shape}, got {tuple(x.shape[1:])}"
            )
        return F.softplus(self.net(x.detach().float(), s, t, condition.float().expand(len(x), -1))).float()

    def weight(self, x: Tensor, stats: Tensor, condition: Tensor) -> Tensor:
        remaining, dt = stats[:, 3:].exp().unbind(1)
        return self(x, 1 - remaining, 1 - remaining + dt, condition)

    def operand(self, x: Tensor, start: Scalar, end: Scalar, convention: Convention, condition: Tensor) -> Tensor:
        s, t = ((x.new_zeros(len(x), dtype=torch.float32) + convention.time(time)).float() for time in (start, end))
        return self(x, s, t, condition)

    def head(self) -> Tensor:
        return self.net.head.weight.detach()

    def arguments(self) -> dict[str, Any]:
        return {"embedding_dim": self.embedding_dim, "latent_shape": list(self.latent_shape)}
