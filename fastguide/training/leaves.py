"""The guidance network as training differentiates it."""

import torch
from torch import Tensor

from fastguide.schedules import LearnedSchedule
from fastguide_kernels.reference.network import Layers, Times, evaluate, prepare


def _tensors(layers: Layers) -> list[Tensor]:
    return [*(view for name, view in layers.w.items() if name != "trunk.weight"), *layers.trunk]


class Leaves:
    """The views of a schedule's flat weights, each a leaf of autograd. They follow the weights as those change.

    Differentiating through the flat vector would slice it, and join a new gradient, at every step.
    """

    def __init__(self, schedule: LearnedSchedule, size: int) -> None:
        """For latents with `size` elements a sample."""
        layers = prepare(schedule.weights.detach(), schedule.architecture, size)
        self.layers = layers._replace(
            w={name: view.detach() for name, view in layers.w.items()}, trunk=tuple(v.detach() for v in layers.trunk)
        )
        self.leaves = [view.requires_grad_() for view in _tensors(self.layers)]
        self.gradient = torch.zeros_like(schedule.weights)
        self.slots = _tensors(prepare(self.gradient, schedule.architecture, size))

    def omega(self, stats: Tensor, condition: Tensor, times: Times | None = None) -> Tensor:
        return evaluate(self.layers, condition, stats, times=times)

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """One for each of the schedule's parameters, which is the flat vector alone. The next call overwrites it."""
        torch._foreach_copy_(self.slots, torch.autograd.grad(loss, self.leaves))
        return [self.gradient]
