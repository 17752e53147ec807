"""How training encodes a prompt for each image family and calls its denoiser, on unpacked [B, C, H, W] latents."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from fastguide.pipelines.families import Prompt, masked, padded


def call_default(pipe: Any, name: str) -> Any:
    return inspect.signature(type(pipe).__call__).parameters[name].default


def pack(x: Tensor) -> Tensor:
    return rearrange(x, "b c (h p) (w q) -> b (h w) (c p q)", p=2, q=2)


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    return rearrange(tokens, "b (h w) (c p q) -> b c (h p) (w q)", h=like.shape[2] // 2, p=2, q=2)


def _sd3_prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    tokens, _, pooled, _ = pipe.encode_prompt(
        texts, None, None, do_classifier_free_guidance=False, max_sequence_length=length
    )
    return {"tokens": tokens, "pooled": pooled}


def _sd3(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Any:
    timestep = sigma * pipe.scheduler.config.num_train_timesteps
    return pipe.transformer(x, prompt["tokens"], prompt["pooled"], timestep, return_dict=False)[0]


def _flux_prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    tokens, pooled, _ = pipe.encode_prompt(texts, max_sequence_length=length)
    return {"tokens": tokens, "pooled": pooled}


def _flux(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Any:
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


def _qwen_prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    return masked(*pipe.encode_prompt(texts, max_sequence_length=length))


def _qwen(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Any:
    output = pipe.transformer(
        pack(x),
        encoder_hidden_states=prompt["tokens"],
        encoder_hidden_states_mask=prompt["mask"],
        timestep=sigma,
        img_shapes=[[(1, x.shape[2] // 2, x.shape[3] // 2)]] * len(x),
        return_dict=False,
    )
    return unpack(output[0], x)


def _z_image_prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    # The pipeline rewrites the list that it is given.
    return padded(pipe.encode_prompt(list(texts), do_classifier_free_guidance=False, max_sequence_length=length)[0])


def _z_image(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Any:
    captions = [
        tokens[:length] for tokens, length in zip(prompt["tokens"], prompt["mask"].sum(1).tolist(), strict=True)
    ]
    return pipe.transformer(list(x[:, :, None]), 1 - sigma, captions, return_dict=False)[0]


def _sana_prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    instruction = None if negative else call_default(pipe, "complex_human_instruction")
    return masked(
        *pipe.encode_prompt(texts, False, max_sequence_length=length, complex_human_instruction=instruction)[:2]
    )


def _sana(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Any:
    timestep = sigma * pipe.scheduler.config.num_train_timesteps * pipe.transformer.config.timestep_scale
    return pipe.transformer(x, prompt["tokens"], timestep, encoder_attention_mask=prompt["mask"], return_dict=False)[0]


class Adapter(NamedTuple):
    prompt: Callable[[Any, list[str], int, bool], Prompt]
    denoise: Callable[[Any, Tensor, Tensor, Prompt], Any]  # returns what `Family.velocity` takes
    tokenizer: str = "tokenizer"  # the one that max_sequence_length applies to
    call_options: tuple[tuple[str, Any], ...] = ()  # that make a call keep to the size that it is asked for


ADAPTERS = {
    "SD3": Adapter(_sd3_prompt, _sd3, "tokenizer_3"),
    "Flux": Adapter(_flux_prompt, _flux, "tokenizer_2"),
    "Qwen-Image": Adapter(_qwen_prompt, _qwen),
    "Z-Image": Adapter(_z_image_prompt, _z_image),
    "Sana": Adapter(_sana_prompt, _sana, call_options=(("use_resolution_binning", False),)),
}
