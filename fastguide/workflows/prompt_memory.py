"""Running a pipeline's text encoders once for prompts that it is called with again."""

import time
from typing import Any

import torch

# A call encodes its prompts, and in some families its negative prompts apart from them.
REMEMBERED_CALLS = 2


class PromptMemory:
    """Stands in for a pipeline's `encode_prompt`. It must be given texts, and not tensors.

    A pipeline that has no such method never calls it.
    """

    def __init__(self, encode: Any) -> None:
        self.encode = encode
        self.known: dict[str, Any] = {}
        self.finished = 0.0  # on the clock of `time.perf_counter`, when the latest prompts were ready

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = repr((args, kwargs))
        self.known[key] = self.known.pop(key) if key in self.known else self.encode(*args, **kwargs)
        if len(self.known) > REMEMBERED_CALLS:
            del self.known[next(iter(self.known))]
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.finished = time.perf_counter()
        return self.known[key]


def remember_prompts(pipe: Any) -> PromptMemory:
    pipe.encode_prompt = memory = PromptMemory(getattr(pipe, "encode_prompt", None))
    return memory
