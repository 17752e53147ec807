"""Flux."""

from typing import Any

import torch
from torch import Tensor

from fastguide.families.family import Family, call_default, pack, unpack
from fastguide.hosts.diffusers.model_call import Prompt


def _prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    tokens, pooled, _ = pipe.encode_prompt(texts, max_sequence_length=length)
    return {"tokens": tokens, "pooled": pooled}


def _denoise(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
    distilled = pipe.transformer.config.guidance_embeds
    output = pipe.transformer(
        pack(x),
        encoder_hidden_states=prompt["tokens"],
        pooled_projections=prompt["pooled"],
        timestep=sigma,
        guidance=torch.full_like(sigma, call_default(pipe, "guidance_scale")) if distilled else None,
        txt_ids=x.new_zeros(prompt["tokens"].shape[1], 3),
        img_ids=pipe._prepare_latent_image_ids(len(x), x.shape[2] // 2, x.shape[3] // 2, x.device, x.dtype),
        return_dict=False,
    )
    return unpack(output[0], x)


FAMILY = Family("Flux", _prompt, _denoise, "tokenizer_2")
