"""The families that can be trained on: how each encodes a prompt and calls its denoiser on [B, C, H, W] latents.

A new one is one more entry of `FAMILIES`. `fg.guide` needs none.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from fastguide.pipelines.batches import Prompt, masked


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


def _sd3(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
    timestep = sigma * pipe.scheduler.config.num_train_timesteps
    return pipe.transformer(x, prompt["tokens"], prompt["pooled"], timestep, return_dict=False)[0]


def _flux_prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    tokens, pooled, _ = pipe.encode_prompt(texts, max_sequence_length=length)
    return {"tokens": tokens, "pooled": pooled}


def _flux(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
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


def _qwen(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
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
    return masked(pipe.encode_prompt(list(texts), do_classifier_free_guidance=False, max_sequence_length=length)[0])


def _z_image(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
    captions = [
        tokens[:length] for tokens, length in zip(prompt["tokens"], prompt["mask"].sum(1).tolist(), strict=True)
    ]
    frames = pipe.transformer(list(x[:, :, None]), 1 - sigma, captions, return_dict=False)[0]
    return -torch.stack(frames).squeeze(2)


def _sana_prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    instruction = None if negative else call_default(pipe, "complex_human_instruction")
    return masked(
        *pipe.encode_prompt(texts, False, max_sequence_length=length, complex_human_instruction=instruction)[:2]
    )


def _sana(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
    timestep = sigma * pipe.scheduler.config.num_train_timesteps * pipe.transformer.config.timestep_scale
    output = pipe.transformer(x, prompt["tokens"], timestep, encoder_attention_mask=prompt["mask"], return_dict=False)
    return output[0][:, : x.shape[1]]  # any further channels are a variance


def _renormalise_tokens(guided: Tensor, v_cond: Tensor) -> Tensor:
    """Qwen-Image gives each token of the guided velocity the norm of the conditional one."""
    tokens = pack(guided)
    target, actual = (torch.linalg.vector_norm(v.float(), dim=-1, keepdim=True) for v in (pack(v_cond), tokens))
    return unpack((tokens * (target / actual.clamp(min=1e-20))).to(guided.dtype), guided)


class Family(NamedTuple):
    name: str
    prompt: Callable[[Any, list[str], int, bool], Prompt]
    denoise: Callable[[Any, Tensor, Tensor, Prompt], Tensor]  # the velocity, with diffusers' sign
    tokenizer: str = "tokenizer"  # the one that max_sequence_length applies to
    adjust: Callable[[Tensor, Tensor], Tensor] | None = None  # what the pipeline does to the guided velocity
    call_options: tuple[tuple[str, Any], ...] = ()  # that make a call keep to the size that it is asked for
    mixed_precision: bool = False  # see `workflows.loading.dtypes`


FAMILIES = {
    "StableDiffusion3Pipeline": Family("SD3", _sd3_prompt, _sd3, "tokenizer_3"),
    "FluxPipeline": Family("Flux", _flux_prompt, _flux, "tokenizer_2"),
    "QwenImagePipeline": Family("Qwen-Image", _qwen_prompt, _qwen, adjust=_renormalise_tokens),
    "ZImagePipeline": Family("Z-Image", _z_image_prompt, _z_image),
    "SanaPipeline": Family(
        "Sana", _sana_prompt, _sana, call_options=(("use_resolution_binning", False),), mixed_precision=True
    ),
}


def text_to_image_family(class_name: str) -> Family:
    if class_name not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise TypeError(f"training and the commands take the text-to-image pipelines {known}, and not a {class_name}")
    return FAMILIES[class_name]
