"""The back ends as PyTorch operators, for autograd and `torch.compile`. Plain calls skip them and their overhead.

An operator takes no record, so these spell one out. Scalars are tensors here, since a float would be compiled in as a
constant. Workspaces are private, since `mode="reduce-overhead"` refuses memory that outlives a call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastguide.step.table import MODULES, REFERENCE
from fastguide.step.tracing import is_transformed
from fastguide_kernels.operands import Convention, Gradients, Operands, Rule


def _empty_stats(x: Tensor, wanted: bool = True) -> Tensor:
    return x.new_empty((x.shape[0] if wanted else 0, 5), dtype=torch.float32)


@torch.library.custom_op("fastguide::step", mutates_args=())
def step(
    backend: str, x: Tensor, cond: Tensor, uncond: Tensor | None, omega: Tensor, start: Tensor, end: Tensor,
    convention: Sequence[float], offset: float, rule: str, first: float, second: float, with_stats: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Differentiable only without a rule."""
    chosen = Rule(rule, first, second) if rule else None
    operands = Operands(x, cond, uncond, omega, offset, start, end, Convention(*convention), chosen, with_stats)
    out, stats = MODULES[backend].step(operands, private=True)
    return out, _empty_stats(x, False) if stats is None else stats


@torch.library.custom_op("fastguide::stats", mutates_args=())
def stats(
    backend: str, x: Tensor, cond: Tensor, uncond: Tensor | None, start: Tensor, end: Tensor,
    convention: Sequence[float],
) -> Tensor:  # fmt: skip
    operands = Operands(x, cond, uncond, 0.0, 0.0, start, end, Convention(*convention))
    return MODULES[backend].stats(operands, private=True)


def _empty_grads(grad: Tensor, cond: Tensor, uncond: Tensor, wanted: list[bool]) -> list[Tensor]:
    grads = [torch.empty_like(grad, dtype=v.dtype) for v, w in zip((cond, uncond), wanted, strict=False) if w]
    return [*grads, grad.new_empty(grad.shape[0], dtype=torch.float32)] if wanted[2] else grads


def _spread(grads: list[Tensor], wanted: list[bool]) -> Gradients:
    given = iter(grads)
    cond, uncond, omega = (next(given) if w else None for w in wanted)
    return cond, uncond, omega


def _gradients(
    backend: str, grad: Tensor, cond: Tensor, uncond: Tensor, wanted: list[bool],
    omega: Tensor, start: Tensor, end: Tensor, convention: Sequence[float], offset: float,
) -> list[Tensor]:  # fmt: skip
    """The `wanted` ones of the gradients of cond, uncond and omega."""
    grads = _empty_grads(grad, cond, uncond, wanted)
    operands = Operands(grad, cond, uncond, omega, offset, start, end, Convention(*convention))
    MODULES[backend].backward(operands, _spread(grads, wanted))
    return grads


step_backward = torch.library.custom_op("fastguide::step_backward", _gradients, mutates_args=())
step.register_fake(lambda _, x, *rest: (torch.empty_like(x), _empty_stats(x, rest[-1])))
stats.register_fake(lambda _, x, *rest: _empty_stats(x))
step_backward.register_fake(lambda *arguments: _empty_grads(*arguments[1:5]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.backend, _, cond, uncond, omega, start, end, ctx.convention, ctx.offset, *_ = inputs
    ctx.save_for_backward(cond, uncond, omega, start, end)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    cond, uncond, omega, start, end = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[2:5])
    arguments = grad, cond, uncond, wanted, omega, start, end, ctx.convention, ctx.offset
    # A second derivative, or a batch of gradients, has to see the arithmetic.
    if torch.is_grad_enabled() or is_transformed() or torch._C._functorch.is_legacy_batchedtensor(grad):
        grads = _gradients(REFERENCE, *arguments)
    else:
        grads = step_backward(ctx.backend, *arguments) if any(wanted) else []
    grad_cond, grad_uncond, grad_omega = _spread(grads, wanted)
    if grad_omega is not None:
        grad_omega = grad_omega.sum_to_size(omega.shape).to(omega.dtype)
    return None, grad, grad_cond, grad_uncond, grad_omega, *[None] * 8


step.register_autograd(_backward, setup_context=_save)
