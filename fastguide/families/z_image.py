"""Z-Image."""

from typing import Any

import torch
from torch import Tensor

from fastguide.families.family import Family
from fastguide.hosts.diffusers.model_call import Prompt, masked


def _prompt(pipe: Any, texts: list[str], length: int, negative: bool) -> Prompt:
    # The pipeline rewrites the list that it is given.
    return masked(pipe.encode_prompt(list(texts), do_classifier_free_guidance=False, max_sequence_length=length)[0])


def _denoise(pipe: Any, x: Tensor, sigma: Tensor, prompt: Prompt) -> Tensor:
    captions = [
        tokens[:length] for tokens, length in zip(prompt["tokens"], prompt["mask"].sum(1).tolist(), strict=True)
    ]
    frames = pipe.transformer(list(x[:, :, None]), 1 - sigma, captions, return_dict=False)[0]
    return -torch.stack(frames).squeeze(2)


FAMILY = Family("Z-Image", _prompt, _denoise)
