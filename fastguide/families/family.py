"""What a family of pipelines must say for itself, and the helpers that several share."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from einops import rearrange
from torch import Tensor

from fastguide.hosts.diffusers.model_call import Prompt


class Family(NamedTuple):
    name: str
    prompt: Callable[[Any, list[str], int, bool], Prompt]
    denoise: Callable[[Any, Tensor, Tensor, Prompt], Tensor]  # the velocity, with diffusers' sign
    tokenizer: str = "tokenizer"  # the one that max_sequence_length applies to
    adjust: Callable[[Tensor, Tensor], Tensor] | None = None  # what the pipeline does to the guided velocity
    call_options: tuple[tuple[str, Any], ...] = ()  # that make a call keep to the size that it is asked for
    mixed_precision: bool = False  # see `workflows.loading.dtypes`


def call_default(pipe: Any, name: str) -> Any:
    return inspect.signature(type(pipe).__call__).parameters[name].default


def pack(x: Tensor) -> Tensor:
    return rearrange(x, "b c (h p) (w q) -> b (h w) (c p q)", p=2, q=2)


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    return rearrange(tokens, "b (h w) (c p q) -> b c (h p) (w q)", h=like.shape[2] // 2, p=2, q=2)
