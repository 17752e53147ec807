"""The launchers as PyTorch operators, for autograd and `torch.compile`. Plain calls skip them and their overhead.

Scalars are tensors here, since a float would be compiled in as a constant. Workspaces are private, since
`mode="reduce-overhead"` refuses memory that outlives a call.
"""

from typing import Any

import torch
from torch import Tensor

from fastguide_kernels import launch
from fastguide_kernels.operands import Rule


def _empty_stats(x: Tensor, wanted: bool = True) -> Tensor:
    return x.new_empty((x.shape[0] if wanted else 0, 5), dtype=torch.float32)


@torch.library.custom_op("fastguide::step", mutates_args=())
def step(
    x: Tensor, v_cond: Tensor, v_uncond: Tensor, omega: Tensor, offset: float, start: Tensor, end: Tensor,
    sigmas: bool, rule: str, first: float, second: float, with_stats: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Differentiable only without a rule."""
    chosen = Rule(rule, first, second) if rule else None
    out, stats = launch.step(x, v_cond, v_uncond, omega, offset, start, end, sigmas, chosen, with_stats, private=True)
    return out, _empty_stats(x, False) if stats is None else stats


@torch.library.custom_op("fastguide::stats", mutates_args=())
def stats(x: Tensor, v_cond: Tensor, v_uncond: Tensor, start: Tensor, end: Tensor, sigmas: bool) -> Tensor:
    return launch.stats(x, v_cond, v_uncond, start, end, sigmas, private=True)


def _empty_grads(grad: Tensor, v_cond: Tensor, v_uncond: Tensor, wanted: list[bool]) -> list[Tensor]:
    grads = [torch.empty_like(grad, dtype=v.dtype) for v, w in zip((v_cond, v_uncond), wanted, strict=False) if w]
    return [*grads, grad.new_empty(grad.shape[0], dtype=torch.float32)] if wanted[2] else grads


def _spread(grads: list[Tensor], wanted: list[bool]) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    given = iter(grads)
    cond, uncond, omega = (next(given) if w else None for w in wanted)
    return cond, uncond, omega


@torch.library.custom_op("fastguide::step_backward", mutates_args=())
def step_backward(
    grad: Tensor, v_cond: Tensor, v_uncond: Tensor, wanted: list[bool],
    omega: Tensor, offset: float, start: Tensor, end: Tensor,
) -> list[Tensor]:  # fmt: skip
    """The `wanted` ones of the gradients of v_cond, v_uncond and omega."""
    grads = _empty_grads(grad, v_cond, v_uncond, wanted)
    launch.backward(grad, v_cond, v_uncond, omega, offset, start, end, _spread(grads, wanted))
    return grads


step.register_fake(lambda x, *rest: (torch.empty_like(x), _empty_stats(x, rest[-1])))
stats.register_fake(lambda x, *_: _empty_stats(x))
step_backward.register_fake(lambda *arguments: _empty_grads(*arguments[:4]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, v_cond, v_uncond, omega, ctx.offset, start, end, *_ = inputs
    ctx.save_for_backward(v_cond, v_uncond, omega, start, end)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    v_cond, v_uncond, omega, start, end = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[1:4])
    grads = step_backward(grad, v_cond, v_uncond, wanted, omega, ctx.offset, start, end) if any(wanted) else []
    grad_cond, grad_uncond, grad_omega = _spread(grads, wanted)
    if grad_omega is not None:
        grad_omega = grad_omega.sum_to_size(omega.shape).to(omega.dtype)
    return grad, grad_cond, grad_uncond, grad_omega, *[None] * 8


step.register_autograd(_backward, setup_context=_save)
