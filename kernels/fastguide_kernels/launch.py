"""The launchers. A step's weight is `omega + offset`, so that a tensor of guidance scales needs no launch of its own.

`private` gives the call a workspace that is not kept afterwards.
"""

import torch
from torch import Tensor

from fastguide_kernels.operands import Network, Rule, Scalar
from fastguide_kernels.plan import plan_for

_NO_POINTERS = (None, None, None)
_NO_STRIDES = (0, 0, 0)
_NO_RULE = Rule("")


def _split(
    omega: Scalar, offset: float, start: Scalar, end: Scalar
) -> tuple[tuple[Tensor | None, ...], tuple[float, ...], tuple[int, ...]]:
    """The pointer, number and stride that the kernels take for each of the three scalars."""
    if type(omega) is float and type(start) is float and type(end) is float:
        return _NO_POINTERS, (omega + offset, start, end), _NO_STRIDES
    (a, b, c), numbers, strides = zip(
        *[
            (v, 0.0, v.stride(0) if v.ndim else 0) if isinstance(v, Tensor) else (None, v, 0)
            for v in (omega, start, end)
        ],
        strict=True,
    )
    return (a, b, c), (numbers[0] + offset, numbers[1], numbers[2]), strides


def _new_stats(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], 5), dtype=torch.float32)


def step(
    x: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor,
    omega: Scalar | Network,
    offset: float,
    start: Scalar,
    end: Scalar,
    sigmas: bool,
    rule: Rule | None,
    with_stats: bool,
    out: Tensor | None = None,
    private: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """One launch for a given weight; two when a rule or the network must see the whole sample first."""
    if out is None:
        out = torch.empty_like(x)
    stats = _new_stats(x) if with_stats else None
    network = None
    if isinstance(omega, Network):
        network, omega = omega, 0.0
    pointers, numbers, scalar_strides = _split(omega, offset, start, end)
    walk = x.device, x.shape, (x.stride(), v_cond.stride(), v_uncond.stride(), out.stride()), scalar_strides, sigmas

    if rule is None and network is None:
        plan = plan_for("step", *walk)
        counters, partials = plan.workspace(private)[:2] if with_stats else (None, None)
        plan.launch((x, v_cond, v_uncond, out, stats, None, counters, partials, *pointers), numbers)
        return out, stats

    name, first, second = rule or _NO_RULE
    if network is None:
        plan, weights, embedding = plan_for("reduce", *walk, name), None, None
    else:
        weights, embedding, architecture = network
        prompts, width = embedding.shape
        plan = plan_for("reduce", *walk, name, architecture, width if prompts > 1 else 0)
    counters, partials, mix, _, _ = plan.workspace(private)
    state = x if with_stats or network else None
    plan.launch(
        (state, v_cond, v_uncond, stats, mix, counters, partials, weights, embedding, *pointers),
        (*numbers, first, second),
    )
    plan_for("step", *walk, name).launch((x, v_cond, v_uncond, out, None, mix, None, None, *pointers), numbers)
    return out, stats


def stats(
    x: Tensor, v_cond: Tensor, v_uncond: Tensor, start: Scalar, end: Scalar, sigmas: bool, private: bool = False
) -> Tensor:
    result = _new_stats(x)
    pointers, numbers, scalar_strides = _split(0.0, 0.0, start, end)
    plan = plan_for(
        "reduce", x.device, x.shape, (x.stride(), v_cond.stride(), v_uncond.stride()), scalar_strides, sigmas
    )
    counters, partials = plan.workspace(private)[:2]
    plan.launch((x, v_cond, v_uncond, result, None, counters, partials, None, None, *pointers), (*numbers, 0.0, 0.0))
    return result


def backward(
    grad: Tensor,
    v_cond: Tensor,
    v_uncond: Tensor,
    omega: Scalar,
    offset: float,
    start: Scalar,
    end: Scalar,
    grads: tuple[Tensor | None, Tensor | None, Tensor | None],
) -> None:
    """Fills the given `grads`: of the two velocities, both laid out as `empty_like(grad)`, and of omega, [B] fp32."""
    pointers, numbers, scalar_strides = _split(omega, offset, start, end)
    written = next((g for g in grads[:2] if g is not None), v_cond)
    strides = grad.stride(), v_cond.stride(), v_uncond.stride(), written.stride()
    plan = plan_for("backward", grad.device, grad.shape, strides, scalar_strides, False)
    counters, partials = (None, None) if grads[2] is None else plan.workspace(private=True)[:2]
    plan.launch((grad, v_cond, v_uncond, *grads, counters, partials, *pointers), numbers)
