"""The rewards and features that a pipeline's training can use, as functions of latents."""

import dataclasses
import functools
import importlib
import runpy
from collections.abc import Callable

import torch
from torch import Tensor

from fastguide.data.cache import EncodingCache
from fastguide.pretrained.clip import Clip
from fastguide.training import held_out
from fastguide.training.caption_head import CaptionHead
from fastguide.training.objective import Features, Reward, Task
from fastguide.training.rewards import checked_output
from fastguide.training.settings import Settings
from fastguide.workflows.activations import activations
from fastguide.workflows.backbone import Backbone

# reward(images [B, 3, H, W] in [0, 1], captions) -> [B], differentiable in the images.
ImageReward = Callable[[Tensor, list[str]], Tensor]
FITTED_PAIRS = 4096  # real ones, which scale the activations and train the caption head


def import_reward(name: str) -> ImageReward:
    """`package.module:function` or `path/to/file.py:function`. This runs the code that the user has named."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ValueError(f"the reward must be captions, clip, none, module:function or file.py:function, got {name!r}")
    names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    if not callable(names.get(attribute)):
        raise ValueError(f"{source} has no function {attribute}")
    return names[attribute]


def try_reward(reward: ImageReward, size: int, device: torch.device) -> None:
    """Refuses a reward of the wrong shape, or a NaN one, before the data is encoded."""
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)
    if not checked_output("reward", reward(images, ["a photo", "a drawing"]), images, 1).isfinite().all():
        raise FloatingPointError("the reward returned NaN or infinity for two test images")


class LastCall:
    """A function of latents that remembers its last result, so that the reward and the features share their work."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.last: tuple[Tensor, Tensor] | None = None

    def __call__(self, latents: Tensor) -> Tensor:
        if self.last is None or latents is not self.last[0]:
            self.last = None  # first, so that two batches are never held at once
            self.last = latents, self.function(latents)
        return self.last[1]


class Teachers:
    """Makes the reward and the features that a run asks for."""

    def __init__(self, backbone: Backbone, task: Task, settings: Settings, clip: Clip | None) -> None:
        self.task, self.settings, self.clip = task, settings, clip
        self.images = LastCall(backbone.decode)
        self.embedding = LastCall(lambda latents: self._clip().embed_pixels(self.images(latents)))
        self.activations = LastCall(functools.partial(activations, backbone, task.flow.negative))

    def _clip(self) -> Clip:
        assert self.clip is not None
        return self.clip

    @functools.cached_property
    def _standardised(self) -> tuple[Features, Tensor, Tensor]:
        """The activations on the scale of real images', those images' own, and the embeddings of their captions."""
        task = dataclasses.replace(self.task, features=self.activations)
        real, embeddings = held_out.real_data(task, self.settings, FITTED_PAIRS)
        spread, centre = torch.std_mean(real, 0, correction=0)
        spread = spread.clamp(min=1e-3)  # for a channel that never moves
        return lambda latents: (self.activations(latents) - centre) / spread, (real - centre) / spread, embeddings

    def features(self, name: str) -> Features | None:
        return self._standardised[0] if name == "backbone" else self.embedding if name == "clip" else None

    def reward(self, choice: str | ImageReward, cache: EncodingCache) -> Reward | None:
        if callable(choice):
            return lambda latents, cond: choice(self.images(latents), cache.captions(cond["caption"]))
        if choice == "clip":
            texts = self._clip().embed_captions
            return lambda latents, cond: (self.embedding(latents) * texts(cache.captions(cond["caption"]))).sum(1)
        if choice == "none":
            return None
        features, *pairs = self._standardised
        head = CaptionHead.fit(*pairs)
        return lambda latents, cond: head(features(latents), self.task.flow.embedding(cond))
