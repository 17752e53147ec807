"""How each family of pipelines calls its denoiser. A new family is one more entry of `FAMILIES`."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Arguments = dict[str, Any]  # of a denoiser, by name
Prompt = dict[str, Tensor]  # "tokens" [B, L, D], with "pooled" [B, E] or "mask" [B, L]


class Passes(enum.Enum):
    SEPARATE = "a conditional call, then an unconditional one"
    UNCOND_FIRST = "one batch of [unconditional, conditional]"
    COND_FIRST = "one batch of [conditional, unconditional]"


def embed(prompt: Prompt) -> Tensor:
    """What a learned schedule sees of a prompt: the pooled embedding, or else the mean of its real tokens."""
    if "pooled" in prompt:
        return prompt["pooled"].float()
    mask = prompt["mask"].bool()[..., None]
    return torch.where(mask, prompt["tokens"], 0).sum(1, dtype=torch.float32) / mask.sum(1).clamp(min=1)


def masked(tokens: Tensor, mask: Tensor | None) -> Prompt:
    """Without a mask, padding is the tokens that are all zero."""
    return {"tokens": tokens, "mask": tokens.any(-1) if mask is None else mask.bool()}


def padded(tokens: list[Tensor]) -> Prompt:
    return masked(pad_sequence(tokens, batch_first=True), None)


def _pooled(arguments: Arguments) -> Prompt:
    return {"tokens": arguments["encoder_hidden_states"], "pooled": arguments["pooled_projections"]}


def renormalise_tokens(guided: Tensor, v_cond: Tensor) -> Tensor:
    """Qwen-Image gives each token of the guided velocity the norm of the conditional one."""
    target, actual = (torch.linalg.vector_norm(v.float(), dim=-1, keepdim=True) for v in (v_cond, guided))
    return (guided * (target / actual.clamp(min=1e-20))).to(guided.dtype)


def _without_variance(output: Tensor, config: Any) -> Tensor:
    return output.chunk(2, dim=1)[0] if config.out_channels // 2 == config.in_channels else output


@dataclass(frozen=True)
class Family:
    name: str
    pipelines: tuple[str, ...]  # class names; the first is the text-to-image one
    modular: tuple[str, ...]
    passes: Passes
    batched: tuple[str, ...]  # the denoiser's arguments with a batch dimension, starting with the positional ones
    prompt: Callable[[Arguments], Prompt]
    scale: str = "guidance_scale"  # the argument of a call that turns its unconditional pass on
    needs_negative: bool = False  # whether that pass also needs a negative prompt
    latents: Callable[[Any], Tensor] = lambda first_argument: first_argument
    velocity: Callable[[Any, Any], Tensor] = lambda output, config: output  # with diffusers' sign
    adjust: Callable[[Tensor, Tensor], Tensor] | None = None  # what the pipeline does to the guided velocity
    refused: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # options, with the values that are fine


def _with_variants(stem: str) -> tuple[str, ...]:
    return tuple(f"{stem}{variant}Pipeline" for variant in ("", "Img2Img", "Inpaint"))


_IP_ADAPTER = dict.fromkeys(
    (f"{sign}ip_adapter_image{form}" for sign in ("", "negative_") for form in ("", "_embeds")), ()
)
_COMMON = ("hidden_states", "timestep", "encoder_hidden_states")

FAMILIES = (
    Family(
        "SD3",
        _with_variants("StableDiffusion3"),
        ("StableDiffusion3ModularPipeline",),
        Passes.UNCOND_FIRST,
        (*_COMMON, "pooled_projections"),
        _pooled,
        refused=_IP_ADAPTER | {"skip_guidance_layers": ()},
    ),
    Family(
        "Flux",
        _with_variants("Flux"),
        (),  # Flux's modular pipelines have no guider
        Passes.SEPARATE,
        (*_COMMON, "pooled_projections", "guidance"),
        _pooled,
        scale="true_cfg_scale",
        needs_negative=True,
        refused=_IP_ADAPTER,
    ),
    Family(
        "Qwen-Image",
        _with_variants("QwenImage"),
        ("QwenImageModularPipeline",),
        Passes.SEPARATE,
        (*_COMMON, "encoder_hidden_states_mask", "guidance"),
        lambda arguments: masked(arguments["encoder_hidden_states"], arguments.get("encoder_hidden_states_mask")),
        scale="true_cfg_scale",
        needs_negative=True,
        adjust=renormalise_tokens,
    ),
    Family(
        "Z-Image",
        _with_variants("ZImage"),
        ("ZImageModularPipeline",),
        Passes.COND_FIRST,
        ("x", "t", "cap_feats"),
        lambda arguments: padded(arguments["cap_feats"]),
        latents=lambda frames: torch.stack(frames).squeeze(2),
        velocity=lambda frames, config: torch.stack(frames).squeeze(2).neg_(),
        refused={"cfg_normalization": (0,), "cfg_truncation": (1,)},
    ),
    Family(
        "Sana",
        ("SanaPipeline",),
        (),
        Passes.UNCOND_FIRST,
        (*_COMMON, "encoder_attention_mask"),
        lambda arguments: masked(arguments["encoder_hidden_states"], arguments["encoder_attention_mask"]),
        velocity=_without_variance,
    ),
    Family(
        "Wan",
        ("WanPipeline", "WanImageToVideoPipeline", "WanVideoToVideoPipeline"),
        ("WanModularPipeline", "Wan22ModularPipeline"),
        Passes.SEPARATE,
        (*_COMMON, "encoder_hidden_states_image"),
        lambda arguments: masked(arguments["encoder_hidden_states"], None),
    ),
)


def family_named(class_name: str) -> Family:
    for family in FAMILIES:
        if class_name in family.pipelines or class_name in family.modular:
            return family
    known = ", ".join(family.pipelines[0] for family in FAMILIES)
    raise TypeError(f"fastguide does not handle {class_name}: it handles {known}, and their image-to-image forms")
