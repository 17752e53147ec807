"""The arguments of one call of a model: which are batched, and what they say of the latents and the prompt."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastguide.hosts.diffusers.request import Refusal

Prompt = dict[str, Tensor]  # "tokens" [B, L, D], with "pooled" [B, E] or "mask" [B, L]
Rows = slice | Tensor

# diffusers' names for a model's arguments. An argument is taken to be batched if it is as long as the batch, unless:
_NEVER_BATCHED = re.compile(r"rotary|rope|_scale$|_idx$|_layers$|^(txt|img)_ids$")
_BATCH_SECOND = ("encoder_hidden_states_llama3",)
_LATENTS = ("hidden_states", "sample", "x", "latents")
_TOKENS = ("encoder_hidden_states", "cap_feats", "text_bth")
_POOLED = ("pooled_projections", "pooled_embeds", "text_embeds")
_MASKS = ("encoder_hidden_states_mask", "encoder_attention_mask", "attention_mask")


def embed(prompt: Prompt) -> Tensor:
    """What a learned schedule sees of a prompt: the pooled embedding, or else the mean of its real tokens."""
    if "pooled" in prompt:
        return prompt["pooled"].float()
    mask = prompt["mask"].bool()[..., None]
    return torch.where(mask, prompt["tokens"], 0).sum(1, dtype=torch.float32) / mask.sum(1).clamp(min=1)


def masked(tokens: Tensor | list[Tensor], mask: Tensor | None = None) -> Prompt:
    """Without a mask, padding is the tokens that are all zero."""
    tokens = pad_sequence(tokens, batch_first=True) if isinstance(tokens, list) else tokens
    return {"tokens": tokens, "mask": tokens.any(-1) if mask is None else mask.bool()}


def _first(arguments: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)


def prompt_in(arguments: dict[str, Any]) -> Prompt:
    if (pooled := _first(arguments, _POOLED)) is not None:
        return {"pooled": pooled}
    if (tokens := _first(arguments, _TOKENS)) is None:
        raise Refusal(f"a learned schedule needs the prompt, and its model has no argument {', '.join(_TOKENS)}")
    mask = _first(arguments, _MASKS)  # which may go on over the image's tokens
    return masked(tokens, mask[:, : tokens.shape[1]] if isinstance(mask, Tensor) and mask.ndim == 2 else None)


def stacked(value: Any) -> Any:
    """A batch that is a list of equal tensors, as one tensor."""
    alike = isinstance(value, list) and len({getattr(item, "shape", None) for item in value}) == 1
    return torch.stack(value) if alike and isinstance(value[0], Tensor) else value


def overlap(value: Any, like: Tensor) -> tuple[Tensor, tuple[slice, ...]] | None:
    """A view of the leading part that `value` has in common with `like`, and that part's index.

    A model's input may go on with a mask or a reference image, and its output with a variance.
    """
    if not isinstance(value, Tensor):
        return None
    for dim in reversed(range(1, value.ndim)):
        value = value.squeeze(dim) if value.ndim > like.ndim else value
    part = tuple(slice(min(sizes)) for sizes in zip(value.shape, like.shape, strict=False))
    return (value[part], part) if value.ndim == like.ndim and len(value) == len(like) else None


def map_tensors(function: Callable[[Any], Any], value: Any, leaf: Any = Tensor) -> Any:
    """`tree_map_only` over tuples, lists and dicts, at a tenth of its cost, which would show at every step."""
    if isinstance(value, leaf):
        return function(value)
    if isinstance(value, dict):
        return _like(value, {key: map_tensors(function, item, leaf) for key, item in value.items()})
    if isinstance(value, tuple | list):
        return _like(value, [map_tensors(function, item, leaf) for item in value])
    return value


def _like(container: Any, entries: Any) -> Any:
    """A container of the same class, which may be a named tuple or a model's output class."""
    kind = type(container)
    if isinstance(entries, dict):
        return entries if kind is dict else kind(**entries)
    return kind(*entries) if hasattr(kind, "_make") else kind(entries)


def take(value: Any, rows: Rows, size: int, listed: bool = False, name: str = "") -> Any:
    """The `rows` of all in `value` that is batched by `size`. With `listed`, a batch may be a list of tensors."""
    if isinstance(value, Tensor):
        if name in _BATCH_SECOND:
            return value[:, rows]
        if not value.ndim or (value.ndim < 3 and _NEVER_BATCHED.search(name)):
            return value
        if len(value) == size:
            return value[rows]
        repeated = value.ndim > 2 and len(value) > size and len(value) % size == 0  # for each frame, say
        return value.unflatten(0, (size, -1))[rows].flatten(0, 1) if repeated else value
    if isinstance(value, dict):
        return _like(value, {key: take(item, rows, size, listed, str(key)) for key, item in value.items()})
    if not isinstance(value, list | tuple) or _NEVER_BATCHED.search(name):
        return value
    if isinstance(value, list) and len(value) == size and (listed or not _holds_batch(value, size)):
        return value[rows] if isinstance(rows, slice) else [value[row] for row in rows.tolist()]
    return _like(value, [take(item, rows, size, listed, name) for item in value])


def _holds_batch(items: list[Any], size: int) -> bool:
    return any(isinstance(item, Tensor) and item.ndim > 2 and len(item) % size == 0 for item in items)


@functools.cache
def parameter_names(method: Any) -> list[str]:
    """Those that may be positional, after `self`."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@dataclass(frozen=True)
class ModelCall:
    """A call that the pipeline makes of a model."""

    model: Any
    arguments: dict[str, Any]
    positional: int

    @classmethod
    def of(cls, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "ModelCall":
        kind = type(model.__dict__.get("_modules", {}).get("_orig_mod", model))  # what torch.compile wrapped
        names = parameter_names(getattr(kind, "forward", kind.__call__)) if args else []
        return cls(model, {names[i] if i < len(names) else str(i): v for i, v in enumerate(args)} | kwargs, len(args))

    @property
    def latents(self) -> Tensor | list[Tensor]:
        found = _first(self.arguments, _LATENTS)
        return next(iter(self.arguments.values())) if found is None else found

    @property
    def listed(self) -> bool:
        return isinstance(self.latents, list)

    def __len__(self) -> int:
        return len(self.latents) if isinstance(self.latents, Tensor | list) else 0

    def doubled(self) -> bool:
        """Whether the batch holds each sample's latents twice. This waits for the device."""
        half, odd = divmod(len(self), 2)
        if odd or not half:
            return False
        first, again = (self.latents[i] for i in (0, half))
        return all(map(torch.equal, first, again)) if isinstance(first, list) else torch.equal(first, again)

    def take(self, rows: Rows) -> "ModelCall":
        return ModelCall(self.model, take(self.arguments, rows, len(self), self.listed), self.positional)

    def with_latents(self, latents: Any) -> "ModelCall":
        own = self.latents
        return ModelCall(
            self.model, {k: latents if v is own else v for k, v in self.arguments.items()}, self.positional
        )

    def run(self) -> Any:
        items = list(self.arguments.items())
        return self.model(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))
