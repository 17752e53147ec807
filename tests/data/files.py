"""Small data sets, in memory and on disk."""

import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fastguide.data.images import Broken, try_rgb
from fastguide.data.samples import Source
from fastguide.data.selection import select
from fastguide.data.sources import read_samples

CAPTIONS = ["a café, at night", 'the "moon"; full', "=1+1"]
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
NAMES = ["0.png", "1.PNG", "2.v1.png"]
EXPECTED = list(zip(COLOURS, CAPTIONS, strict=True))


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


FILES = {name: encoded(Image.new("RGB", (4, 3), colour)) for name, colour in zip(NAMES, COLOURS, strict=True)}
RED, GREEN, BLUE = FILES.values()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tar(files, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def karpathy(names, captions, splits=None, **more):
    images = [
        {"filename": name, "split": split, "sentences": [{"tokens": caption.lower().split(), "raw": caption}]} | more
        for name, caption, split in zip(names, captions, splits or ["test"] * len(names), strict=True)
    ]
    return {"images": images, "dataset": "coco"}


def beside(suffix, encode=str.encode):
    return {name.rpartition(".")[0] + suffix: encode(caption) for name, caption in zip(NAMES, CAPTIONS, strict=True)}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def survey(path, **options):
    """The number of images that a command finds, before it loads any model."""
    return len(select(Source(path, **options), copies=True))


def contents(path, **options):
    """Each sample's colour, or None if it is broken, and its caption."""
    samples = read_samples(Source(path, **options))
    images = [(try_rgb(sample.name, sample.read()), sample.caption) for sample in samples]
    return [(None if isinstance(image, Broken) else image.getpixel((0, 0)), caption) for image, caption in images]
