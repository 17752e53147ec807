"""Any pipeline that a command has loaded, and how it is called."""

from collections.abc import Sequence
from typing import Any

import torch

from fastguide.hosts.diffusers.identity import denoisers
from fastguide.hosts.diffusers.options import call_names
from fastguide.hosts.diffusers.swapping import stock_class


class Loaded:
    def __init__(
        self,
        pipe: Any,
        device: torch.device,
        size: int | None = None,
        text_length: int | None = None,
        offload: str = "auto",
    ) -> None:
        """`size` is the side of square images. Without it or `text_length`, the pipeline's own defaults stand."""
        self.pipe, self.device, self.offload, self.text_length = pipe, device, offload, text_length or 0
        given = {"height": size, "width": size, "max_sequence_length": text_length}
        self.call_options: dict[str, Any] = {name: value for name, value in given.items() if value}
        sides = [getattr(model, "config", {}).get("sample_size") for model in denoisers(pipe)]
        side = next(
            (side for side in (getattr(pipe, "default_sample_size", None), *sides) if isinstance(side, int)), 128
        )
        self.size: int = size or side * getattr(pipe, "vae_scale_factor", 1)

    def components(self, *prefixes: str) -> dict[str, Any]:
        return {name: part for name, part in sorted(self.pipe.components.items()) if name.startswith(prefixes) and part}


def takes(pipe: Any, name: str) -> bool:
    return name in call_names(stock_class(pipe))[1]


def require_arguments(pipe: Any, *names: str) -> None:
    if lacking := [name for name in names if not takes(pipe, name)]:
        raise TypeError(f"{type(pipe).__name__} takes no {', '.join(lacking)}")


def batch_arguments(pipe: Any, prompts: Sequence[str], seeds: Sequence[int], options: dict[str, Any]) -> dict[str, Any]:
    """Those of a call for these prompts, or for as many pictures if it takes none.

    Each picture has a seed of its own, so neither the batch nor the device changes its noise.
    """
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    batch: dict[str, Any] = {"generator": generators if len(seeds) > 1 else generators[0]}
    if takes(pipe, "prompt"):
        batch["prompt"] = list(prompts)
    elif takes(pipe, "batch_size"):
        batch["batch_size"] = len(seeds)
    if isinstance(negative := options.get("negative_prompt"), str):  # some pipelines want it of the prompt's type
        batch["negative_prompt"] = [negative] * len(seeds)
    return {name: value for name, value in options.items() if value is not None} | batch
