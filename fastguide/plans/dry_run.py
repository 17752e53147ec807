"""A sampler's linear part and its noise, from running it on unit vectors in place of latents."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastguide.plans.course import MAX_STEPS, Array, Unplannable

# Runs the sampler from a first state to the last, and asks the function for the output at each state on the way.
Loop = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
UNIT = 2.0**-24  # so small that no clipping or thresholding sets in
NOISY_ROWS = 256
_GAUSSIAN = ("randn", "randn_like")
_OTHER_DRAWS = ("rand", "randint", "randperm", "normal", "normal_", "uniform_", "bernoulli", "multinomial")


class LinearPart(NamedTuple):
    solver: Array  # `Course.solver`
    noise: Array  # [N]: the standard deviation of the noise that each step adds to the state


class OwnNoise(TorchFunctionMode):
    """In this thread, every draw comes from a private generator. Gaussian noise is zero in the first `quiet` rows."""

    def __init__(self, quiet: int = 0) -> None:
        super().__init__()
        self.quiet, self.generator = quiet, torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.endswith("_like") and name.startswith("rand") and len(args) == 1:
            func, args, kwargs = getattr(torch, name.removesuffix("_like")), (args[0].shape,), {"dtype": args[0].dtype}
        elif name not in (*_GAUSSIAN, *_OTHER_DRAWS):
            return func(*args, **kwargs)
        drawn = func(
            *args, **kwargs | {"generator": self.generator} | ({"device": "cpu"} if "device" in kwargs else {})
        )
        if name in _GAUSSIAN and drawn.ndim:
            drawn[: self.quiet] = 0
        return drawn


def linear_part(loop: Loop, steps: int, ndim: int) -> LinearPart:
    """Row 0 of the batch is a unit first state, row k + 1 a unit output k, the next is all zero, and the rest noise."""
    if steps > MAX_STEPS:
        raise Unplannable(f"a plan takes calls of at most {MAX_STEPS} steps, and this one has {steps}")
    inputs = (UNIT * torch.eye(steps + 1, steps + 2 + NOISY_ROWS)).view(steps + 1, -1, *[1] * (ndim - 1))
    states: list[Tensor] = []

    def output(state: Tensor) -> Tensor:
        states.append(state.clone())
        return inputs[len(states)].clone()

    try:
        with OwnNoise(steps + 2), torch.no_grad():
            states.append(loop(inputs[0].clone(), output))
        rows = torch.stack(states).view(steps + 1, steps + 2 + NOISY_ROWS).double().numpy()
    except Exception as error:  # the sampler is the user's, and may fail in any way on such latents
        raise Unplannable(f"its sampler cannot be rehearsed ({type(error).__name__}: {error})") from error
    solver, zero, noisy = np.split(rows, [steps + 1, steps + 2], axis=1)
    if zero.any() or not np.isfinite(rows).all():
        raise Unplannable("its sampler's step is not a linear one with Gaussian noise")
    carried = (noisy[1:] * noisy[:-1]).sum(1) / (noisy[:-1] ** 2).sum(1).clip(min=1e-300)
    added = np.linalg.norm(noisy[1:] - carried[:, None] * noisy[:-1], axis=1) / math.sqrt(NOISY_ROWS)
    return LinearPart(solver / UNIT, added)
