"""Rewards on images, reached from latents through the pipeline's VAE."""

import importlib
import runpy
from collections.abc import Callable

import torch
from torch import Tensor

from fastguide.data.cache import EncodingCache
from fastguide.pipelines.batches import Prompt
from fastguide.pretrained.clip import Clip
from fastguide.training.rewards import checked_output
from fastguide.workflows.backbone import Backbone

# reward(images [B, 3, H, W] in [0, 1], captions) -> [B], differentiable in the images.
ImageReward = Callable[[Tensor, list[str]], Tensor]


def import_reward(name: str) -> ImageReward:
    """`package.module:function` or `path/to/file.py:function`. This runs the code that the user has named."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ValueError(f"the reward must be clip, none, module:function or file.py:function, got {name!r}")
    names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    if not callable(names.get(attribute)):
        raise ValueError(f"{source} has no function {attribute}")
    return names[attribute]


def try_reward(reward: ImageReward, size: int, device: torch.device) -> None:
    """Refuses a reward of the wrong shape, or a NaN one, before the data is encoded."""
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)
    if not checked_output("reward", reward(images, ["a photo", "a drawing"]), images, 1).isfinite().all():
        raise FloatingPointError("the reward returned NaN or infinity for two test images")


class LatentJudge:
    """The reward and the features of latents. Called on the same tensor, they share one decode and one CLIP pass."""

    def __init__(self, backbone: Backbone, cache: EncodingCache, clip: Clip | None, own: ImageReward | None) -> None:
        self.backbone, self.cache, self.clip, self.own = backbone, cache, clip, own
        self.latents: Tensor | None = None
        self.known: dict[str, Tensor] = {}

    def _images(self, latents: Tensor) -> Tensor:
        if latents is not self.latents:
            self.known = {}  # before decoding, so that two batches are never held at once
            self.latents, self.known = latents, {"images": self.backbone.decode(latents)}
        return self.known["images"]

    def features(self, latents: Tensor) -> Tensor:
        assert self.clip is not None
        images = self._images(latents)
        if "embedding" not in self.known:
            self.known["embedding"] = self.clip.embed_pixels(images)
        return self.known["embedding"]

    def reward(self, latents: Tensor, cond: Prompt) -> Tensor:
        captions = self.cache.captions(cond["caption"])
        if self.own is not None:
            return self.own(self._images(latents), captions)
        assert self.clip is not None
        return (self.features(latents) * self.clip.embed_captions(captions)).sum(1)
