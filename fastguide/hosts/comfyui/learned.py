"""A learned schedule in ComfyUI: its prompt as it is in diffusers, and the models that it refuses."""

import math
from typing import Any

import torch
from torch import Tensor

from fastguide.hosts.diffusers.model_call import embed, masked
from fastguide.schedules import NetworkSchedule


def check_latents(schedule: NetworkSchedule, x: Tensor, exploding: bool) -> None:
    """Refuses a model that cannot be the one that `fastguide train` had."""
    if (trained := schedule.provenance.latent_shape) is None:
        return
    if exploding:
        raise ValueError("this schedule was trained for a flow model, and this model is not one")
    if trained[0] != x.shape[1]:
        raise ValueError(f"this schedule was trained on latents of {trained[0]} channels, and these have {x.shape[1]}")
    if len(trained) == 3 and math.prod(x.shape[2:-2]) > 1:
        raise ValueError("this schedule was trained on pictures, and these latents are a video")


def embedding(schedule: NetworkSchedule, positive: list[dict[str, Any]], x: Tensor) -> Tensor:
    """[B, E] for the latents `x`: what the schedule gets of the same prompt in diffusers."""
    prompt, *others = positive
    tokens, pooled = prompt.get("cross_attn"), prompt.get("pooled_output")
    if any(other.get("cross_attn") is not tokens for other in others):
        raise ValueError("a learned schedule takes one positive prompt, and this conditioning combines several")
    if pooled is not None:
        found = embed({"pooled": pooled})
    elif tokens is not None:
        found = embed(masked(tokens, prompt.get("attention_mask")))
    else:
        raise ValueError("a learned schedule needs a prompt, and this conditioning has none")
    if found.shape[1:] != (schedule.embedding_dim,):
        raise ValueError(
            f"this schedule was trained on prompt embeddings of width {schedule.embedding_dim}, and this model's text "
            f"encoder gives {found.shape[-1]}: it is for another model"
        )
    return found[torch.arange(len(x)) % len(found)].to(x.device)
