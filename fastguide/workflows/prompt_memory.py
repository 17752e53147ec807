"""Running a pipeline's text encoders once for a prompt that comes again, in a later call or in the same batch."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastguide.hosts.diffusers.model_call import map_tensors
from fastguide.workflows.placement import models_of

# A call encodes its prompts, and in some families its negative prompts apart from them.
REMEMBERED_CALLS = 2


@contextlib.contextmanager
def _distinct_rows(encoder: nn.Module) -> Iterator[None]:
    """In the block it runs equal rows of tokens once. A pipeline repeats the negative prompt for each picture."""
    places: list[Tensor | None] = []

    def before(_: Any, *inputs: Any) -> Any:
        tensors: list[Tensor] = []
        map_tensors(tensors.append, inputs)
        if not tensors or any(t.ndim != 2 or t.shape != tensors[0].shape or t.is_floating_point() for t in tensors):
            return places.append(None)
        rows = torch.cat([tensor.cpu().long() for tensor in tensors], 1).tolist()
        kept, place = torch.tensor([rows.index(row) for row in rows]).unique(return_inverse=True)
        places.append(place if len(kept) < len(rows) else None)
        return map_tensors(lambda tensor: tensor[kept], inputs)

    def after(_: Any, inputs: Any, output: Any) -> Any:
        return output if (place := places.pop()) is None else map_tensors(lambda tensor: tensor[place], output)

    with encoder.register_forward_pre_hook(before, with_kwargs=True), encoder.register_forward_hook(after):
        yield


class PromptMemory:
    """Stands in for a pipeline's `encode_prompt`. It must be given texts, and not tensors.

    A pipeline that has no such method never calls it.
    """

    def __init__(self, pipe: Any) -> None:
        self.encode: Any = getattr(pipe, "encode_prompt", None)
        self.encoders = models_of(pipe, "text_encoder")
        self.known: dict[str, Any] = {}
        self.finished = 0.0  # on the clock of `time.perf_counter`, when the latest prompts were ready

    def _encoded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with contextlib.ExitStack() as hooks:
            for encoder in self.encoders:
                hooks.enter_context(_distinct_rows(encoder))
            return self.encode(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = repr((args, kwargs))
        self.known[key] = self.known.pop(key) if key in self.known else self._encoded(args, kwargs)
        if len(self.known) > REMEMBERED_CALLS:
            del self.known[next(iter(self.known))]
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.finished = time.perf_counter()
        return self.known[key]


def remember_prompts(pipe: Any) -> PromptMemory:
    pipe.encode_prompt = memory = PromptMemory(pipe)
    return memory
