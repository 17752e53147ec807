"""The families that can be trained on: how each encodes a prompt and calls its denoiser on [B, C, H, W] latents.

A new one is one more file here, and its entry in `FAMILIES`. `fg.guide` needs none.
"""

from fastguide.families import flux, qwen, sana, sd3, z_image
from fastguide.families.family import Family, call_default, pack, unpack

__all__ = ["FAMILIES", "Family", "call_default", "pack", "text_to_image_family", "unpack"]

FAMILIES = {
    "StableDiffusion3Pipeline": sd3.FAMILY,
    "FluxPipeline": flux.FAMILY,
    "QwenImagePipeline": qwen.FAMILY,
    "ZImagePipeline": z_image.FAMILY,
    "SanaPipeline": sana.FAMILY,
}


def text_to_image_family(class_name: str) -> Family:
    if class_name not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise TypeError(f"training takes the text-to-image pipelines {known}, and not a {class_name}")
    return FAMILIES[class_name]
