"""SD3."""

from typing import Any

from torch import Tensor

from fastguide.families.family import Family
from fastguide.hosts.diffusers.model_call import Prompt


def _prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    tokens, _, pooled, _ = pipe.encode_prompt(
        texts, None, None, do_classifier_free_guidance=False, max_sequence_length=length
    )
    return {"tokens": tokens, "pooled": pooled}


def _denoise(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
    timestep = sigma * pipe.scheduler.config.num_train_timesteps
    return pipe.transformer(x, prompt["tokens"], prompt["pooled"], timestep, return_dict=False)[0]


FAMILY = Family("SD3", _prompt, _denoise, "tokenizer_3")
