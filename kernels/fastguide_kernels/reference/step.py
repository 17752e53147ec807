"""The step as its formulas read, in fp32. Autograd, `torch.func` and `torch.compile` all see through it."""

import math

import torch
from torch import Tensor

from fastguide_kernels import formulas
from fastguide_kernels.operands import Gradients, Network, Operands, Rule, Scalar
from fastguide_kernels.reference import network
from fastguide_kernels.reference.algebra import add_scaled, dot, rows, scaled


def _times(o: Operands) -> tuple[Scalar, Scalar, Scalar]:
    """1 - s, t - s, and the scale from outputs to velocities. In fp64 where the device has it, since t - s cancels."""
    origin, direction, gain, _, pole = o.convention
    start, end = (v.double() if isinstance(v, Tensor) and not v.is_mps else v for v in (o.start, o.end))
    remaining = (1 - origin) - direction * start
    return remaining, direction * (end - start), formulas.scale_of(gain, pole, remaining) if pole else gain


def _weight(o: Operands) -> Scalar:
    assert not isinstance(o.omega, Network)
    return (o.omega.float() if isinstance(o.omega, Tensor) else o.omega) + o.offset


def _velocity(o: Operands, output: Tensor, scale: Scalar) -> Tensor:
    leaning = o.x is not None and o.convention.lean != 0
    return scaled(scale, output.float() + o.convention.lean * o.x.float() if leaning else output.float())  # type: ignore[union-attr]


def _delta(o: Operands, scale: Scalar) -> Tensor:
    return scaled(scale, o.cond.float() - (o.cond if o.uncond is None else o.uncond))


def _stats(x: Tensor | None, cond: Tensor, delta: Tensor, remaining: Scalar, dt: Scalar) -> Tensor:
    assert x is not None
    x, cond, delta = x.detach().float(), cond.detach(), delta.detach()
    cond_norm, delta_norm, cosine = formulas.geometry(dot(cond, cond), dot(delta, delta), dot(x, x), dot(x, delta))
    spans = [(torch.zeros_like(cosine) + span).float().log() for span in (remaining, dt)]
    return torch.stack([cond_norm.log(), delta_norm.log(), cosine, *spans], dim=1).detach()


def _rule_weights(rule: Rule, base: Tensor, delta: Tensor, omega: Scalar) -> tuple[Scalar, Tensor]:
    base, delta = rows(base), rows(delta)
    if rule.name == "rescale":
        base, delta = base - base.mean(1, keepdim=True), delta - delta.mean(1, keepdim=True)
    moments = dot(base, base), dot(base, delta), dot(delta, delta), base.sum(1), delta.sum(1)
    return formulas.RULES[rule.name](moments, max(base.shape[1], 1), omega, rule.first, rule.second)


def _plus(total: Tensor, weights: tuple[float, ...], terms: tuple[Tensor | None, ...]) -> Tensor:
    for weight, term in zip(weights, terms, strict=True):
        total = total if term is None else add_scaled(total, weight, term.float())
    return total


def stats(o: Operands, private: bool = False) -> Tensor:
    remaining, dt, scale = _times(o)
    return _stats(o.x, _velocity(o, o.cond, scale), _delta(o, scale), remaining, dt)


def step(o: Operands, private: bool = False) -> tuple[Tensor, Tensor | None]:
    remaining, dt, scale = _times(o)
    cond, delta = _velocity(o, o.cond, scale), _delta(o, scale)
    geometry = _stats(o.x, cond, delta, remaining, dt) if o.with_stats or isinstance(o.omega, Network) else None
    if isinstance(o.omega, Network):
        assert geometry is not None
        omega: Scalar = network.omega(o.omega, geometry, math.prod(cond.shape[1:]))
    else:
        omega = _weight(o)

    if o.rule is None:
        guided = add_scaled(cond, omega, delta)  # Eq. 6
    else:
        base = _velocity(o, o.uncond, scale) if o.rule.name == "zero_star" and o.uncond is not None else cond
        weight, extra = _rule_weights(o.rule, base, delta, omega)
        guided = add_scaled(add_scaled(cond, weight, delta), extra, base)

    if o.memory is None:
        assert o.x is not None
        result = add_scaled(o.x.float(), dt, guided)  # Eq. 4
    else:
        mix, history, keep, forecast = o.memory
        result = _plus(scaled(mix.velocity, guided), (mix.state, *mix.history), (o.x, *history))
        if forecast and o.x is not None:
            miss = _plus(-guided, forecast, (o.x, *history))
            geometry = torch.stack([dot(miss, miss), dot(o.x.float(), o.x.float())], dim=1).detach()
        if keep is not None:
            keep.copy_(guided)
    result = result.to((o.cond if o.x is None else o.x).dtype) if o.out is None else o.out.copy_(result)
    return result, geometry if o.with_stats or (o.memory and o.memory.forecast) else None


def backward(o: Operands, gradients: Gradients) -> None:
    """Fills the given `gradients` of a plain step. `o.x` is the gradient of its result."""
    assert o.x is not None
    _, dt, scale = _times(o)
    grad, omega = scaled(dt * scale, o.x.float()), _weight(o)
    for target, weight in zip(gradients, (1 + omega, -omega), strict=False):
        if target is not None:
            target.copy_(scaled(weight, grad))
    if gradients[2] is not None:
        gradients[2].copy_(dot(grad, _delta(o, 1.0)))
