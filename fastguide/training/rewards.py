"""Calling a user's reward: checked, and a few samples at a time."""

import torch
from torch import Tensor

from fastguide.flow import Cond, take
from fastguide.training.objective import Reward


def checked_reward(reward: Reward, x1: Tensor, cond: Cond) -> Tensor:
    value = reward(x1, cond)
    if not isinstance(value, Tensor) or value.shape != (len(x1),):
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ValueError(f"reward returned {found} for {len(x1)} samples: it must return a [B] tensor")
    if x1.requires_grad and not value.requires_grad:
        raise ValueError("reward has no gradient with respect to its samples: compute it without no_grad or detach")
    return value.float()


@torch.enable_grad()
def reward_and_gradient(reward: Reward, x1: Tensor, cond: Cond, batch_size: int) -> tuple[Tensor, Tensor]:
    """[B] rewards and their gradients. Each micro-batch's graph is freed before the next is built."""
    values, gradients = [], []
    for first in range(0, len(x1), batch_size):
        rows = slice(first, first + batch_size)
        part = x1[rows].detach().requires_grad_()
        value = checked_reward(reward, part, take(cond, rows))
        values.append(value.detach())
        gradients.append(torch.autograd.grad(value.sum(), part)[0])
    return torch.cat(values), torch.cat(gradients)
