"""A text-to-image pipeline as the flow model, encoders and decoder that training and evaluation need."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch import Tensor, nn

from fastguide.families import call_default, text_to_image_family
from fastguide.hosts.diffusers.model_call import Prompt, embed
from fastguide.runtime.processes import default_device
from fastguide.workflows.loaded import Loaded
from fastguide.workflows.loading import load_pipeline
from fastguide.workflows.options import BackboneOptions, ModelOptions
from fastguide.workflows.placement import taking_a_turn

# Rows through the denoiser at once, at 512x512. The activations of a 1B transformer then take about 3 GB.
ROWS_AT_512 = 64


class Backbone(Loaded):
    def __init__(
        self,
        pipe: Any,
        device: torch.device,
        size: int | None = None,
        text_length: int | None = None,
        offload: str = "auto",
    ) -> None:
        """`size` is the side of the square images, and by default the model's own."""
        self.family = text_to_image_family(type(pipe).__name__)
        side = pipe.transformer.config.get("sample_size") or 128
        size = size or pipe.vae.config.get("sample_size") or side * pipe.vae_scale_factor
        self.patch = patch = 2 if self.family.name != "Sana" else pipe.transformer.config.patch_size
        if size % (pipe.vae_scale_factor * patch) or size <= 0:
            raise ValueError(f"the resolution must be a multiple of {pipe.vae_scale_factor * patch}, got {size}")
        limit = getattr(getattr(pipe, self.family.tokenizer), "model_max_length", math.inf)
        text_length = text_length or int(min(call_default(pipe, "max_sequence_length"), limit))
        super().__init__(pipe, device, size, text_length, offload)
        self.call_options |= self.family.call_options
        for model in pipe.components.values():
            if isinstance(model, nn.Module):
                model.requires_grad_(False)

    def batch_for(self, at_512: int, most: int) -> int:
        """A batch size that takes the memory at this resolution that `at_512` samples take at 512x512."""
        return max(1, min(at_512 * 512**2 // self.size**2, most))

    def shift(self) -> float:
        """The shift of the pipeline's own time grid at this resolution."""
        config = self.pipe.scheduler.config
        if not config.get("use_dynamic_shifting"):
            return float(config.get("shift") or config.get("flow_shift") or 1)
        names = "base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"
        mu = calculate_shift((self.size // self.pipe.vae_scale_factor // 2) ** 2, *(config[name] for name in names))
        return float(mu if config.get("time_shift_type") == "linear" else math.exp(mu))

    @torch.no_grad()
    def encode_prompts(self, texts: list[str], negative: bool = False) -> Prompt:
        return self.family.prompt(self.pipe, texts, self.text_length, negative)

    def turn_of(self, role: str, working_memory: float) -> AbstractContextManager[None]:
        """In the block the VAE and the "text_encoder"s or the "transformer" have the device to themselves."""
        return taking_a_turn(self.pipe, role, self.device, self.offload, working_memory)

    def _normalisation(self, like: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The VAE's latents are `ours * spread + centre`."""
        config = self.pipe.vae.config
        if self.family.name == "Qwen-Image":
            spread, centre = like.new_tensor([config.latents_std, config.latents_mean])[..., None, None]
            return spread, centre
        return 1 / config.scaling_factor, config.get("shift_factor") or 0.0

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] in [0, 1] -> the latents at the mode of the VAE's posterior."""
        vae, video = self.pipe.vae, self.family.name == "Qwen-Image"
        pixels = (2 * images - 1).to(self.device, vae.dtype)
        encoded = vae.encode(pixels[:, :, None] if video else pixels)[0]
        latents = (encoded if isinstance(encoded, Tensor) else encoded.mode()).float()
        spread, centre = self._normalisation(latents)
        return ((latents.squeeze(2) if video else latents) - centre) / spread

    def decode(self, latents: Tensor) -> Tensor:
        """Images in [0, 1], with a gradient."""
        vae, video = self.pipe.vae, self.family.name == "Qwen-Image"
        spread, centre = self._normalisation(latents)
        raw = (latents * spread + centre).to(vae.dtype)
        pixels = vae.decode(raw[:, :, None] if video else raw, return_dict=False)[0]
        return ((pixels.squeeze(2) if video else pixels).float() / 2 + 0.5).clamp(0, 1)

    def velocity(self, x: Tensor, s: Tensor, cond: Prompt) -> Tensor:
        """The denoiser in the paper's convention."""
        model, parts = self.pipe.transformer, []
        prompt = {name: value.to(model.dtype) if value.is_floating_point() else value for name, value in cond.items()}
        if "mask" in prompt:  # padding costs attention and changes nothing
            longest = int(prompt["mask"].sum(1).max())
            prompt |= {name: prompt[name][:, :longest] for name in ("tokens", "mask")}
        step = self.batch_for(ROWS_AT_512, 512)
        for first in range(0, len(x), step):
            rows = slice(first, first + step)
            output = self.family.denoise(
                self.pipe, x[rows].to(model.dtype), 1 - s[rows], {name: value[rows] for name, value in prompt.items()}
            )
            parts.append(-output)
        return torch.cat(parts)

    def modules(self) -> Iterator[nn.Module]:
        """Those that `velocity` runs, by which sampling tells whether it is compiled."""
        return self.pipe.transformer.modules()

    def flow_options(self) -> dict[str, Any]:
        """What `fg.train` and `fg.sample` need besides `velocity` to treat latents as the pipeline does."""
        return {"embed": embed, "adjust": self.family.adjust}


def backbone_of(pipe: Any, device: torch.device, options: BackboneOptions, largest_default: int = 0) -> Backbone:
    """`largest_default` caps the resolution where `options` sets none."""
    size = options.resolution or min(native := Backbone(pipe, device).size, largest_default or native)
    offload = "none" if device.type == "cpu" else options.offload
    return Backbone(pipe, device, size, options.max_sequence_length, offload)


def load_backbone(model: str, options: ModelOptions) -> Backbone:
    device = default_device()
    return backbone_of(load_pipeline(model, device, options), device, options)
