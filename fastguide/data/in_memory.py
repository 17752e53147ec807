"""Captioned images that a program holds: a sequence of (image, caption) pairs, or of a table's rows."""

import functools
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from fastguide.data.columns import as_row
from fastguide.data.images import flattened
from fastguide.data.listings import image_of
from fastguide.data.samples import Sample, Source, from_bytes, from_file


def _of_array(value: Any, place: str) -> Image.Image:
    """Tensors are [C, H, W] and arrays [H, W, C], as torchvision has them."""
    pixels = np.asarray(value.detach().cpu().movedim(0, -1) if hasattr(value, "movedim") and value.ndim == 3 else value)
    if pixels.dtype.kind == "f" and pixels.size and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8 or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))):
        raise ValueError(
            f"{place}: the image must be a PIL image, a file, its bytes, or a [C, H, W] tensor or [H, W, C] array of "
            f"uint8 or of floats in [0, 1], got {type(value).__name__}"
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _as_file(image: Any, place: str) -> IO[bytes]:
    """The rest of the library knows an image by its file's bytes. PPM is the pixels as they are."""
    image = image.copy() if isinstance(image, Image.Image) else _of_array(image, place)
    flattened(image).save(file := io.BytesIO(), "PPM")
    file.seek(0)
    return file


def sequence_samples(items: Sequence[Any], source: Source) -> Iterator[Sample]:
    if isinstance(items, Mapping) or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(
            f"the data is a {type(items).__name__}: pass a folder, a file, or a sequence of (image, caption) pairs "
            'such as a list or one split of a table, `dataset["train"]`'
        )
    for index in range(len(items)):
        item, place = items[index], f"item {index} of the data"
        if isinstance(item, tuple | list) and len(item) == 2:
            item = dict(zip(("image", "text"), item, strict=True))
        if not isinstance(item, Mapping) or (image := image_of(as_row(dict(item), place))) is None:
            raise ValueError(f"{place} is neither an (image, caption) pair nor a row with the columns image and text")
        captions = source.captions(dict(item), place)
        if isinstance(image, bytes):
            yield from from_bytes(place, image, captions)
        elif isinstance(image, str | os.PathLike):
            yield from from_file(Path(image), captions, place)
        else:
            yield from (Sample(place, caption, functools.partial(_as_file, image, place)) for caption in captions)
