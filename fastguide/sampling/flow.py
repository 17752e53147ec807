"""A frozen flow model with its negative condition, as sampling and training call it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastguide_kernels.reference.algebra import add_scaled

# A batch of conditions: a tensor, or a dict of tensors, with the batch first.
Cond = Tensor | dict[str, Tensor]
Velocity = Callable[[Tensor, Tensor, Any], Tensor]
Embed = Callable[[Any], Tensor]
# adjust(guided, v_cond): what a model does to its guided velocity before the step. It leaves v_cond itself alone.
Adjust = Callable[[Tensor, Tensor], Tensor]


def map_cond(function: Callable[..., Tensor], first: Cond, *others: Any) -> Cond:
    if isinstance(first, Tensor):
        return function(first, *others)
    return {key: function(value, *(other[key] for other in others)) for key, value in first.items()}


def take(cond: Cond, rows: slice | Tensor) -> Cond:
    return map_cond(lambda value: value[rows], cond)


def is_compiled(model: Any) -> bool:
    """Whether `torch.compile` wraps a function, a module or any of its blocks. Each batch size then costs a graph."""
    modules = list(getattr(getattr(model, "__self__", model), "modules", list)())  # a method runs those of its object
    parts = [model, *modules, *(vars(module).get("forward") for module in modules)]
    return any(getattr(p, "_compiled_call_impl", None) or hasattr(p, "_torchdynamo_orig_callable") for p in parts)


def _shapes(name: str, cond: Any) -> dict[str, tuple[int, ...]]:
    entries = cond if isinstance(cond, dict) else {"": cond}
    if not entries or not all(isinstance(value, Tensor) for value in entries.values()):
        raise TypeError(f"{name} must be a tensor or a dict of tensors, got {type(cond).__name__}")
    return {key: tuple(value.shape) for key, value in entries.items()}


@dataclass(frozen=True)
class Flow:
    velocity: Velocity
    negative: Cond
    embed: Embed | None = None
    adjust: Adjust | None = None

    def check(self, cond: Cond, batch: int) -> None:
        found = _shapes("cond", cond)
        expected = {key: (batch, *shape) for key, shape in _shapes("negative", self.negative).items()}
        if found != expected:
            raise ValueError(
                f"cond has shape {found.get('', found)}, but {batch} samples with this negative need "
                f"{expected.get('', expected)}: negative is one cond without a batch dimension"
            )

    def beside(self, cond: Cond) -> "Flow":
        """With the negative on the device of `cond` and in its dtype, so that no step has to move it."""
        return replace(self, negative=map_cond(lambda c, n: n.to(c), cond, self.negative))

    def embedding(self, cond: Cond) -> Tensor:
        """The [B, E] embedding that a learned schedule sees."""
        embedding = cond if self.embed is None else self.embed(cond)
        if not (isinstance(embedding, Tensor) and embedding.ndim == 2 and embedding.is_floating_point()):
            raise TypeError(
                "a learned schedule needs a [B, E] float embedding: pass embed=, a function from cond to one"
            )
        return embedding.detach()

    @torch.no_grad()
    def conditional(self, x: Tensor, s: Tensor, cond: Cond) -> Tensor:
        v = self.velocity(x, s, cond)
        if not isinstance(v, Tensor) or v.shape != x.shape:
            found = f"shape {tuple(v.shape)}" if isinstance(v, Tensor) else f"a {type(v).__name__}"
            raise ValueError(f"velocity returned {found} for latents of shape {tuple(x.shape)}")
        return v

    def both(self, x: Tensor, s: Tensor, cond: Cond, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(v_cond, v_uncond) from one call. Samples outside `rows` get no unconditional pass, and so a zero delta."""
        again = slice(None) if rows is None else rows
        count = len(x if rows is None else rows)
        doubled = map_cond(lambda c, n: torch.cat([c, n.to(c).expand(count, *n.shape)]), cond, self.negative)
        v = self.conditional(torch.cat([x, x[again]]), torch.cat([s, s[again]]), doubled)
        v_cond, v_uncond = v.split([len(x), count])
        return v_cond, v_uncond if rows is None else v_cond.index_copy(0, rows, v_uncond)

    def adjusted(self, v_cond: Tensor, v_uncond: Tensor, omega: Tensor) -> Tensor:
        assert self.adjust is not None
        return self.adjust(add_scaled(v_cond.float(), omega, v_cond.float() - v_uncond), v_cond)

    def direction(self, v_cond: Tensor, v_uncond: Tensor, omega: Callable[[], Tensor]) -> Tensor:
        """How the guided velocity moves with each sample's weight: delta, unless the model adjusts it."""
        if self.adjust is None:
            return v_cond.float() - v_uncond
        weight = omega()
        return torch.func.jvp(lambda w: self.adjusted(v_cond, v_uncond, w), (weight,), (torch.ones_like(weight),))[1]
