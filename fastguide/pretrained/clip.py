"""An open_clip model, for scoring pictures and as a differentiable reward."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from fastguide.pretrained.weights import loading

REMEMBERED_CAPTIONS = 4096


def _in_8_bits(images: Tensor) -> Tensor:
    """Rounds the values, and lets the gradient through."""
    images = images.clamp(0, 1)
    return images + ((255 * images).round() / 255 - images).detach()


class Clip:
    def __init__(self, name: str, device: torch.device, **preprocessing: Any) -> None:
        """`name` is ARCHITECTURE:TAG or ARCHITECTURE:FILE."""
        architecture, _, weights = name.partition(":")
        if architecture not in open_clip.list_models() or not weights:
            raise ValueError(f"{name!r} is not ARCHITECTURE:TAG or ARCHITECTURE:FILE with an architecture of open_clip")
        if weights == "openai" and f"{architecture}-quickgelu" in open_clip.list_models():
            architecture += "-quickgelu"  # what OpenAI trained; without it the weights load, and score wrongly
        if not (Path(weights).is_file() or open_clip.get_pretrained_cfg(architecture, weights)):
            raise FileNotFoundError(f"{weights} is neither a file nor one of open_clip's tags for {architecture}")
        with loading(name):
            model, self.preprocess = open_clip.create_model_from_pretrained(
                architecture, weights, device=device, **preprocessing
            )
        self.model, self.device = model.eval().requires_grad_(False), device
        self.tokenizer = open_clip.get_tokenizer(architecture)
        self.known: dict[str, Tensor] = {}

    def identity(self) -> tuple[Any, ...]:
        """All that decides the embeddings, for `fingerprint`."""
        heads = [layer.num_heads for layer in self.model.modules() if hasattr(layer, "num_heads")]  # in no repr
        return self.model, heads, open_clip.get_model_preprocess_cfg(self.model)

    def _encode_text(self, tokens: Tensor) -> Tensor:
        """Under a causal mask nothing after the end token matters, so most of the 77 positions can be left out."""
        model = self.model
        if getattr(model, "attn_mask", None) is None or model.text_pool_type != "argmax":
            return model.encode_text(tokens)
        length = int(tokens.argmax(1).max()) + 1
        whole = model.positional_embedding.data, model.attn_mask
        model.positional_embedding.data, model.attn_mask = whole[0][:length], whole[1][:length, :length]
        try:
            return model.encode_text(tokens[:, :length])
        finally:
            model.positional_embedding.data, model.attn_mask = whole

    @torch.no_grad()
    def embed_captions(self, captions: Sequence[str]) -> Tensor:
        """[B, D] unit vectors."""
        if len(self.known) > REMEMBERED_CAPTIONS:
            self.known.clear()
        if new := [caption for caption in dict.fromkeys(captions) if caption not in self.known]:
            embeddings = self._encode_text(self.tokenizer(new).to(self.device))
            self.known |= zip(new, F.normalize(embeddings.float()), strict=True)
        return torch.stack([self.known[caption] for caption in captions])

    def embed_images(self, images: Sequence[Image]) -> Tensor:
        """[B, D] unit vectors, through the model's own preprocessing."""
        with ThreadPoolExecutor(4) as pool:  # resizing a photo can take longer than the model
            pixels = torch.stack(list(pool.map(self.preprocess, images)))
        return F.normalize(self.model.encode_image(pixels.to(self.device)).float())

    def embed_pixels(self, images: Tensor) -> Tensor:
        """The same for square [B, 3, H, H] images in [0, 1], with a gradient."""
        config = open_clip.get_model_preprocess_cfg(self.model)
        mean, std = (images.new_tensor(config[name])[:, None, None] for name in ("mean", "std"))
        # As Pillow does it: width, then height, in 8 bits each time. CLIP's score moves by 0.01 without the rounding.
        resized, (height, width) = _in_8_bits(images), config["size"]
        for size in ((images.shape[2], width), (height, width)):
            resized = _in_8_bits(F.interpolate(resized, size, mode="bicubic", antialias=True))
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            embeddings = self.model.encode_image((resized - mean) / std)
        return F.normalize(embeddings.float())
