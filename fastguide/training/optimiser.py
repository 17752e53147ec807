"""Adam with the rate's schedule and the average over processes, in a form that a CUDA graph can hold."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fastguide.runtime import processes


class Optimiser:
    def __init__(
        self,
        module: nn.Module,
        rate: Callable[[int], float],
        betas: tuple[float, float],
        boost: tuple[Tensor, Tensor] | None = None,
        gradients: Callable[[Tensor], Sequence[Tensor]] | None = None,
    ) -> None:
        """`boost` is a view of part of a parameter, and the factors on its elements' learning rate.

        `gradients` gives those of a loss, for a module whose parameters autograd does not reach.
        """
        self.parameters, self.rate, self.boost = list(module.parameters()), rate, boost
        self.gradients = gradients or (lambda loss: torch.autograd.grad(loss, self.parameters))
        device = self.parameters[0].device
        self.lr = torch.zeros((), device=device)  # a tensor, so that a captured update follows it
        self.adam = torch.optim.Adam(self.parameters, self.lr, betas, fused=True, capturable=device.type == "cuda")

    def set_step(self, step: int) -> None:
        self.lr.fill_(self.rate(step))

    def descend(self, loss: Tensor) -> None:
        for parameter, grad in zip(self.parameters, self.gradients(loss), strict=True):
            parameter.grad = processes.mean(grad.contiguous())
        if self.boost is None:
            self.adam.step()
            return
        part, factors = self.boost
        before = part.clone()
        self.adam.step()
        part.copy_(before.addcmul_(part - before, factors))

    def state(self) -> dict[str, Tensor]:
        entries = self.adam.state_dict()["state"]
        return {f"{index}.{name}": value for index, entry in entries.items() for name, value in entry.items()}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        entries: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            index, name = key.split(".")
            entries.setdefault(int(index), {})[name] = value
        self.adam.load_state_dict(self.adam.state_dict() | {"state": entries})
        self.adam.param_groups[0]["lr"] = self.lr  # loading copied it
