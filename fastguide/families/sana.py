"""Sana."""

from typing import Any

from torch import Tensor

from fastguide.families.family import Family, call_default
from fastguide.hosts.diffusers.model_call import Prompt, masked


def _prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    instruction = None if negative else call_default(pipe, "complex_human_instruction")
    return masked(
        *pipe.encode_prompt(texts, False, max_sequence_length=length, complex_human_instruction=instruction)[:2]
    )


def _denoise(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
    timestep = sigma * pipe.scheduler.config.num_train_timesteps * pipe.transformer.config.timestep_scale
    output = pipe.transformer(x, prompt["tokens"], timestep, encoder_attention_mask=prompt["mask"], return_dict=False)
    return output[0][:, : x.shape[1]]  # any further channels are a variance


FAMILY = Family("Sana", _prompt, _denoise, call_options=(("use_resolution_binning", False),), mixed_precision=True)
