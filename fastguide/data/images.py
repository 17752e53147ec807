"""Decoding users' photos."""

import io
import logging
import warnings
from collections.abc import Iterable
from typing import IO, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

log = logging.getLogger(__name__)

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
# Named, so that no file reaches Pillow's PostScript reader, which starts Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
MAX_PIXELS = 128_000_000
MAX_BYTES = 1 << 29
UNREADABLE = (OSError, SyntaxError, ValueError, EOFError)


class Oversized(Exception):
    pass


class Broken(NamedTuple):
    name: str
    reason: str


def open_header(file: IO[bytes]) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise Oversized from error
    if image.width * image.height > MAX_PIXELS:
        raise Oversized
    return image


def to_rgb(content: bytes, side: int | None = None) -> Image.Image:
    """Upright, in 8-bit RGB, with transparency laid over white.

    If only `side` pixels each way will be kept, a JPEG is decoded at a fraction of its size that leaves twice that.
    """
    image: Image.Image = open_header(io.BytesIO(content))
    if side is not None:
        image.draft(None, (2 * side, 2 * side))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def try_rgb(name: str, content: bytes, side: int | None = None) -> Image.Image | Broken:
    try:
        return to_rgb(content, side)
    except Image.UnidentifiedImageError:
        return Broken(name, "not an image")
    except UNREADABLE as error:
        return Broken(name, str(error))


class BrokenCount:
    """Names each broken image as it is met, and counts them at the end."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def add(self, broken: Broken) -> None:
        if broken.name not in self.names:
            self.names.add(broken.name)
            log.warning("skipping the broken image %s: %s", *broken)

    def finish(self, usable: int) -> None:
        if not usable:
            raise ValueError(f"the data set has no usable image: {len(self.names)} are broken")
        if self.names:
            log.warning("skipped %d broken image%s", len(self.names), "s" * (len(self.names) > 1))


def square(image: Image.Image, size: int) -> Image.Image:
    """The centre crop, as training sees it."""
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def as_bytes(images: Iterable[Image.Image]) -> Tensor:
    """[B, 3, H, W] uint8."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2).contiguous()
