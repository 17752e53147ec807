"""Qwen-Image."""

from typing import Any

import torch
from torch import Tensor

from fastguide.families.family import Family, pack, unpack
from fastguide.hosts.diffusers.model_call import Prompt, masked


def _prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    return masked(*pipe.encode_prompt(texts, max_sequence_length=length))


def _denoise(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
    output = pipe.transformer(
        pack(x),
        encoder_hidden_states=prompt["tokens"],
        encoder_hidden_states_mask=prompt["mask"],
        timestep=sigma,
        img_shapes=[[(1, x.shape[2] // 2, x.shape[3] // 2)]] * len(x),
        return_dict=False,
    )
    return unpack(output[0], x)


def _renormalise_tokens(guided: Tensor, v_cond: Tensor) -> Tensor:
    """Qwen-Image gives each token of the guided velocity the norm of the conditional one."""
    tokens = pack(guided)
    target, actual = (torch.linalg.vector_norm(v.float(), dim=-1, keepdim=True) for v in (pack(v_cond), tokens))
    return unpack((tokens * (target / actual.clamp(min=1e-20))).to(guided.dtype), guided)


FAMILY = Family("Qwen-Image", _prompt, _denoise, adjust=_renormalise_tokens)
