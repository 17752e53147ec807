"""The Triton back end. `private` gives a call a workspace that is not kept afterwards."""

from typing import Any

import torch
from torch import Tensor

from fastguide_kernels.gpu.launcher import launcher_for
from fastguide_kernels.operands import CHECK_SUMS, MAX_HISTORY, Gradients, Network, Operands, Rule, Scalar
from fastguide_kernels.strides import Strides

_NO_POINTERS = (None, None, None)
_NO_STRIDES = (0, 0, 0)
_NO_MEMORY: tuple[Tensor | None, ...] = (None,) * (1 + MAX_HISTORY)
_NO_RULE = Rule("")


def _split(
    omega: Scalar, offset: float, start: Scalar, end: Scalar
) -> tuple[tuple[Tensor | None, ...], tuple[float, ...], tuple[int, ...]]:
    """The pointer, number and stride that the kernels take for each of the three scalars."""
    if type(omega) is float and type(start) is float and type(end) is float:
        return _NO_POINTERS, (omega + offset, start, end), _NO_STRIDES
    (a, b, c), numbers, strides = zip(
        *[
            (v, 0.0, v.stride(0) if v.ndim else 0) if isinstance(v, Tensor) else (None, float(v), 0)
            for v in (omega, start, end)
        ],
        strict=True,
    )
    return (a, b, c), (numbers[0] + offset, numbers[1], numbers[2]), strides


def _strides(*latents: Tensor | None) -> tuple[Strides | None, ...]:
    return tuple(None if latent is None else latent.stride() for latent in latents)


def _new_stats(cond: Tensor) -> Tensor:
    return torch.empty(cond.shape[0], 5, dtype=torch.float32, device=cond.device)


def step(o: Operands, private: bool = False) -> tuple[Tensor, Tensor | None]:
    """One launch for a given weight; two when a rule or the network must see the whole sample first."""
    x, cond, uncond, omega, offset, start, end, convention, rule, with_stats, out, memory = o
    if out is None:
        out = torch.empty_like(cond if x is None else x)
    stats = _new_stats(cond) if with_stats else None
    network = None
    if type(omega) is Network:
        network, omega = omega, 0.0
    pointers, numbers, scalar_strides = _split(omega, offset, start, end)  # type: ignore[arg-type]
    strides: tuple[Strides | None, ...] = (
        None if x is None else x.stride(),
        cond.stride(),
        None if uncond is None else uncond.stride(),
        out.stride(),
    )
    remembered, mix, forecast = _NO_MEMORY, None, None
    if memory is not None:
        weights, history, keep, _ = memory
        if memory.forecast:
            forecast, stats = memory.forecast, cond.new_empty(len(cond), CHECK_SUMS, dtype=torch.float32)
        remembered = (keep, *history, *_NO_MEMORY[1 + len(history) :])
        mix, strides = (weights.state, weights.velocity, *weights.history), strides + _strides(keep, *history)
    leans = convention.lean != 0

    if rule is None and network is None:
        launcher = launcher_for(
            "check" if forecast else "step", cond.device, cond.shape, strides, scalar_strides, leans
        )
        counters, partials = (None, None) if stats is None else launcher.workspace(private)[:2]
        tensors = (x, cond, uncond, out, stats, None, counters, partials, *pointers, *remembered)
        launcher.launch(tensors, (*numbers, convention, mix, forecast))
        return out, stats

    name, first, second = rule or _NO_RULE
    walk = cond.device, cond.shape, strides, scalar_strides, leans
    if network is None:
        launcher, layers, embedding = launcher_for("reduce", *walk, name), None, None
    else:
        layers, embedding, architecture = network
        prompts, width = embedding.shape
        launcher = launcher_for("reduce", *walk, name, architecture, width if prompts > 1 else 0)
    counters, partials, guidance, _, _ = launcher.workspace(private)
    state = x if with_stats or network or leans else None
    launcher.launch(
        (state, cond, uncond, stats, guidance, counters, partials, layers, embedding, *pointers),
        (*numbers, convention, first, second),
    )
    tensors = (x, cond, uncond, out, None, guidance, None, None, *pointers, *remembered)
    launcher_for("step", *walk, name).launch(tensors, (*numbers, convention, mix, None))
    return out, stats


def _prepared(name: str, o: Operands, omega: Any, *written: Tensor | None) -> tuple[Any, ...]:
    pointers, numbers, scalar_strides = _split(omega, o.offset, o.start, o.end)
    walk = o.cond.device, o.cond.shape, _strides(*o[:3], *written), scalar_strides, o.convention.lean != 0
    return launcher_for(name, *walk), pointers, (*numbers, o.convention)


def stats(o: Operands, private: bool = False) -> Tensor:
    result = _new_stats(o.cond)
    launcher, pointers, numbers = _prepared("reduce", o, 0.0)
    counters, partials = launcher.workspace(private)[:2]
    launcher.launch((*o[:3], result, None, counters, partials, None, None, *pointers), (*numbers, 0.0, 0.0))
    return result


def backward(o: Operands, gradients: Gradients) -> None:
    """Fills the given `gradients` of a plain step. `o.x` is that of its result, and those of latents lie as it does."""
    launcher, pointers, numbers = _prepared("backward", o, o.omega, gradients[gradients[0] is None])
    counters, partials = (None, None) if gradients[2] is None else launcher.workspace(private=True)[:2]
    launcher.launch((*o[:3], *gradients, counters, partials, *pointers), numbers)
