"""Calling a user's reward and features: checked, and a few samples at a time.

Both get the very same tensor, so that they can share work such as a decode.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastguide.sampling.flow import Cond, take
from fastguide.training.objective import Task


def checked_output(name: str, value: object, x1: Tensor, ndim: int) -> Tensor:
    if not isinstance(value, Tensor) or value.ndim != ndim or len(value) != len(x1):
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ValueError(
            f"{name} returned {found} for {len(x1)} samples: it must return {'[B]' if ndim == 1 else '[B, D]'}"
        )
    if x1.requires_grad and not value.requires_grad:
        raise ValueError(f"{name} has no gradient with respect to its samples: compute it without no_grad or detach")
    return value.float()


def _reward(task: Task, x1: Tensor, cond: Cond) -> Tensor:
    return x1.new_zeros(len(x1)) if task.reward is None else checked_output("reward", task.reward(x1, cond), x1, 1)


def _features(task: Task, x1: Tensor) -> Tensor:
    return x1.reshape(len(x1), -1) if task.features is None else checked_output("features", task.features(x1), x1, 2)


def _parts(x1: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
    return ((rows := slice(first, first + size), x1[rows].detach()) for first in range(0, len(x1), size))


@torch.no_grad()
def features_of(task: Task, x1: Tensor, size: int) -> Tensor:
    return torch.cat([_features(task, part) for _, part in _parts(x1, size)])


@torch.no_grad()
def judge(task: Task, x1: Tensor, cond: Cond, size: int, with_features: bool) -> tuple[Tensor, ...]:
    """The rewards, and the features if asked for."""
    results = [
        [_reward(task, part, take(cond, rows)), *([_features(task, part)] if with_features else [])]
        for rows, part in _parts(x1, size)
    ]
    return tuple(torch.cat(column) for column in zip(*results, strict=True))


@torch.enable_grad()
def reward_and_gradient(
    task: Task,
    x1: Tensor,
    cond: Cond,
    size: int,
    weight: float | Tensor = 1.0,
    cost_gradient: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """[B] rewards, and the gradient of `weight * rewards.sum() - cost(features)`.

    `cost_gradient` takes the whole batch's features, and gives the cost's gradient with respect to them.
    Each micro-batch's graph is freed before the next is built, so a cost on several takes one more forward pass.
    """
    slopes = cost_gradient(features_of(task, x1, size)) if cost_gradient and len(x1) > size else None
    values, gradients = [], []
    for rows, part in _parts(x1, size):
        reward = _reward(task, part.requires_grad_(), take(cond, rows))
        if not isinstance(weight, Tensor) and weight == 0:
            reward = reward.detach()  # which saves its backward pass
        total = weight * reward.sum()
        if cost_gradient:
            own = _features(task, part)
            total = total - (own * (cost_gradient(own.detach()) if slopes is None else slopes[rows])).sum()
        values.append(reward.detach())
        gradients.append(torch.autograd.grad(total, part)[0])
    return torch.cat(values), torch.cat(gradients)
