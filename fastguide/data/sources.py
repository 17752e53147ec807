"""The layouts that captioned images come in, each read as one stream of samples in a fixed order."""

import contextlib
import functools
import io
import itertools
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, NamedTuple, TypeVar

from PIL.Image import Image

from fastguide.data import images
from fastguide.data.tables import READERS, as_row, captions_of, decode, read_rows, read_text

T = TypeVar("T")
FILE_COLUMNS = ("file_name", "filename", "image", "image_path", "file", "path", "jpg", "png", "webp")
CAPTION_SUFFIXES = (".txt", ".caption")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class Sample(NamedTuple):
    name: str
    caption: str
    open: Callable[[], IO[bytes]]

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


def _inside(name: str, place: str) -> PurePosixPath:
    path = PureWindowsPath(name)  # which reads both kinds of slash
    if path.anchor or ".." in path.parts:
        raise ValueError(f"{place}: {name} points outside its folder")
    return PurePosixPath(*path.parts)


def _refuse_size(name: Any, size: int) -> None:
    if size > images.MAX_BYTES:
        raise ValueError(f"{name} is larger than {images.MAX_BYTES >> 20} MiB")


def _from_file(path: Path, captions: list[str], place: str) -> Iterator[Sample]:
    if not path.is_file():
        raise FileNotFoundError(f"{place}: the image {path} is missing")
    _refuse_size(path, path.stat().st_size)
    return (Sample(str(path), caption, lambda: path.open("rb")) for caption in captions)


def _from_bytes(name: str, content: bytes, captions: list[str]) -> Iterator[Sample]:
    return (Sample(name, caption, functools.partial(io.BytesIO, content)) for caption in captions)


def _table(path: Path) -> Iterator[Sample]:
    """A metadata file that names its images, or a Parquet shard that holds them."""
    for place, row in read_rows(path):
        captions = captions_of(row, place)
        image = next((row[name] for name in FILE_COLUMNS if row.get(name)), None)
        stored = (row[name] for name in FILE_COLUMNS if isinstance(row.get(name), bytes | dict))
        if isinstance(image := next(stored, image), dict):  # how the `datasets` library stores one
            image = image.get("bytes") or image.get("path")
        if isinstance(image, bytes):
            yield from _from_bytes(place, image, captions)
        elif isinstance(image, str):
            yield from _from_file(path.parent / _inside(image.strip(), place), captions, place)
        else:
            raise ValueError(f"{place}: no image is named. Give it in a column file_name or image")


def _coco(path: Path) -> Iterator[Sample]:
    try:
        content = json.loads(read_text(path))
        names = {image["id"]: _inside(image["file_name"], str(path)) for image in content["images"]}
        notes = [(names[note["image_id"]], note) for note in content["annotations"]]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a COCO captions file ({type(error).__name__}: {error})") from error
    if not notes:
        return
    split, here = path.stem.rpartition("_")[2], path.absolute().parent
    folders = [root / name for root in (here, here.parent) for name in (split, f"images/{split}", "images", "")]
    folder = next((folder for folder in folders if (folder / notes[0][0]).is_file()), here.parent / split)
    for name, note in notes:
        place = f"{path}, annotation {note.get('id')}"
        yield from _from_file(folder / name, captions_of(as_row(note, place), place), place)


def _pairs(files: list[Path]) -> Iterator[Sample]:
    """Images with a caption file of the same name beside each."""
    texts = {str(file.with_suffix("")).lower(): file for file in files if file.suffix.lower() in CAPTION_SUFFIXES}
    for file in files:
        if file.suffix.lower() in images.SUFFIXES:
            text = texts.get(str(file.with_suffix("")).lower()) or texts.get(str(file).lower())
            if text is None:
                raise FileNotFoundError(f"{file} has no caption: add {file.stem}.txt, or a metadata.csv for the folder")
            yield from _from_file(file, captions_of({"text": read_text(text)}, str(text)), str(text))


def _tar(path: Path) -> Iterator[Sample]:
    """A WebDataset shard, whose members are paired by name. Nothing is extracted."""
    try:
        with tarfile.open(path) as archive:
            groups: dict[str, dict[str, tarfile.TarInfo]] = {}
            for member in archive:
                name = _inside(member.name, str(path))
                if member.issym() or member.islnk():
                    raise ValueError(f"{path}: {member.name} is a link, which could point outside its folder")
                if member.isfile() and not name.name.startswith("."):
                    _refuse_size(f"{path}: {member.name}", member.size)
                    groups.setdefault(str(name.with_suffix("")), {})[name.suffix.lower()] = member
            for parts in groups.values():
                if image := next((parts[suffix] for suffix in images.SUFFIXES if suffix in parts), None):
                    place = f"{path}: {image.name}"
                    # In the order of the archive, since a compressed one can only seek back by starting again.
                    content = {suffix: archive.extractfile(part).read() for suffix, part in parts.items()}  # type: ignore[union-attr]
                    text = next((decode(content[suffix]) for suffix in CAPTION_SUFFIXES if suffix in content), None)
                    row = json.loads(content[".json"]) if text is None and ".json" in content else {"text": text}
                    captions = captions_of(as_row(row, place), place)
                    yield from _from_bytes(place, content[Path(image.name).suffix.lower()], captions)
    except (tarfile.TarError, EOFError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated or not a tar shard ({error})") from error


def _file(path: Path) -> Iterator[Sample]:
    if path.name.lower().endswith(TAR_SUFFIXES):
        return _tar(path)
    if path.suffix.lower() in READERS:
        return _table(path)
    if path.suffix.lower() == ".json":
        return _coco(path)
    raise ValueError(f"{path} is not a folder, a table, a COCO captions file or a shard")


def _folder(folder: Path) -> Iterator[Sample]:
    """A metadata file speaks for its folder and all below. Otherwise shards, then image files, then subfolders."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    files = [entry for entry in entries if entry.is_file()]
    listings = [file for file in files if file.stem.lower() == "metadata" and file.suffix.lower() in READERS]
    listings = listings or sorted([*folder.glob("captions*.json"), *folder.glob("annotations/captions*.json")])
    if len(listings) > 1:
        raise ValueError(f"{folder} has several caption files: name one of {', '.join(map(str, listings))}")
    if listings:
        yield from _file(listings[0])
        return
    # img2dataset writes a Parquet file of metadata beside each tar shard.
    tars = [file for file in files if file.name.lower().endswith(TAR_SUFFIXES)]
    for shard in tars or [file for file in files if file.suffix.lower() == ".parquet"]:
        yield from _file(shard)
    yield from _pairs(files)
    for entry in entries:
        if entry.is_dir():
            yield from _folder(entry)


def read_samples(path: Path) -> Iterator[Sample]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    return _folder(path) if path.is_dir() else _file(path)


def survey(path: Path, limit: int | None = None) -> int:
    """Counts the samples from their headers, so that what is missing or oversized is refused before any long work."""
    count = 0
    for sample in itertools.islice(read_samples(path), limit):
        count += 1
        try:
            with sample.open() as file, contextlib.suppress(*images.UNREADABLE):  # named later, when it is skipped
                images.open_header(file)
        except images.Oversized:
            raise ValueError(f"{sample.name} has more than {images.MAX_PIXELS:,} pixels: shrink it") from None
    if not count:
        raise ValueError(f"{path} is empty: it holds no captioned images")
    return count


def in_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def read_images(path: Path, limit: int | None = None) -> Iterator[tuple[Image, str]]:
    """The first `limit` samples as (image, caption), without the broken ones. Threads decode a few at a time."""
    broken, usable = images.BrokenCount(), 0
    with ThreadPoolExecutor(4) as pool:
        for batch in in_batches(itertools.islice(read_samples(path), limit), 8):
            decoded = pool.map(lambda sample: images.try_rgb(sample.name, sample.read()), batch)
            for sample, image in zip(batch, decoded, strict=True):
                if isinstance(image, images.Broken):
                    broken.add(image)
                else:
                    usable += 1
                    yield image, sample.caption
    broken.finish(usable)
