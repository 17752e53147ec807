"""Decoding users' photos."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

# Named, so that no file reaches Pillow's PostScript reader, which starts Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
SUFFIXES = (".mpo", *(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS))
MAX_PIXELS = 128_000_000
MAX_BYTES = 1 << 29
WHITES = {"F": (1, 2**8 - 1, 2**16 - 1), "I": (2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)}


class Oversized(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has more than {MAX_PIXELS:,} pixels: shrink it")


class Broken(NamedTuple):
    name: str
    reason: str


def _open(name: str, file: IO[bytes]) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise Oversized(name) from error
    if image.width * image.height > MAX_PIXELS:
        raise Oversized(name)
    return image


def _broken(name: str, error: Exception) -> Broken:
    """Pillow's readers raise errors of many classes. All but these two mean a damaged file."""
    if isinstance(error, Oversized | MemoryError):
        raise error
    unknown = isinstance(error, Image.UnidentifiedImageError)
    return Broken(name, f"not an image in one of {', '.join(FORMATS)}" if unknown else str(error))


def count_pixels(name: str, file: IO[bytes]) -> int | Broken:
    """From the header alone."""
    try:
        image = _open(name, file)
    except Exception as error:
        return _broken(name, error)
    return image.width * image.height


def _turn_upright(image: Image.Image) -> None:
    with contextlib.suppress(Exception):  # a tag that cannot be read says nothing about the pixels
        image.getexif()
    # Pillow keeps the tags that it has read. Left in `info`, they would be written back, which fails on odd ones.
    # The other entries stay, since some of its readers keep their state there.
    for key in [key for key in image.info if "exif" in str(key) or "xmp" in str(key)]:
        del image.info[key]
    ImageOps.exif_transpose(image, in_place=True)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Deep grey, which `convert` would clip. 32-bit files do not state their white, so it is the next usual one."""
    values = np.asarray(image)
    if image.mode not in WHITES:
        return Image.fromarray((values >> 8).astype(np.uint8))
    if image.mode == "I" and getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
        values = values.view(np.uint32)
    low, high, whites = float(values.min()), float(values.max()), WHITES[image.mode]
    white = next((white for white in whites if high <= white * (1.05 if image.mode == "F" else 1)), None)
    if white is None or low < -0.05 * white or (white != whites[0] and high < white / 16):
        raise ValueError(f"its values run from {low:g} to {high:g}, so its white is unclear: save it in 8 or 16 bits")
    return Image.fromarray((values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8))


def to_rgb(content: bytes, side: int | None = None, name: str = "the image") -> Image.Image:
    """Upright, in 8-bit RGB, with transparency laid over white.

    If only `side` pixels each way will be kept, a JPEG is decoded at a fraction of its size that leaves twice that.
    """
    image = _open(name, io.BytesIO(content))
    if side is not None:
        image.draft(None, (2 * side, 2 * side))
    return flattened(image)


def flattened(image: Image.Image) -> Image.Image:
    """What `to_rgb` makes of an opened image, which this may change."""
    image.load()
    _turn_upright(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def try_rgb(name: str, content: bytes, side: int | None = None) -> Image.Image | Broken:
    try:
        return to_rgb(content, side, name)
    except Exception as error:
        return _broken(name, error)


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


def as_bytes(images: Iterable[Image.Image]) -> "Tensor":
    """[B, 3, H, W] uint8."""
    import torch

    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2).contiguous()
