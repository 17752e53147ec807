"""Captioned images, in any layout, as one stream of samples in a fixed order."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fastguide.data import NoImages
from fastguide.data.archives import TAR_SUFFIXES, tar_samples
from fastguide.data.in_memory import sequence_samples
from fastguide.data.json_layouts import named_parts
from fastguide.data.listings import holds_images, json_samples, table_samples
from fastguide.data.pairs import paired_samples
from fastguide.data.samples import Sample, Source, digest_of, require_file
from fastguide.data.tables import READERS
from fastguide.runtime.outputs import is_output

KARPATHY_FILES = ("dataset_coco.json", "dataset_flickr8k.json", "dataset_flickr30k.json")


class Part(NamedTuple):
    read: Callable[[], Iterator[Sample]]
    packed: bool = False  # whether it holds its images, and does not only name their files


def _file(path: Path, source: Source) -> Part:
    path, parts = named_parts(path)
    require_file(path, str(path))
    if path.name.lower().endswith(TAR_SUFFIXES):
        return Part(functools.partial(tar_samples, path, source), packed=True)
    if path.suffix.lower() in READERS:
        return Part(functools.partial(table_samples, path, source), holds_images(path))
    if path.suffix.lower() == ".json":
        return Part(functools.partial(json_samples, path, source, parts))
    raise NoImages(f"{path} is not a folder, a table, a JSON file or a shard")


def _is_mjhq(file: Path) -> bool:
    """Other tools use its file's name too."""
    if file.name != "meta_data.json":
        return False
    with file.open("rb") as content:
        head = content.read(1 << 16).replace(b"\0", b"")
    return b'"category"' in head and b'"prompt"' in head


def _listing(folder: Path, files: list[Path]) -> Path | None:
    found = [file for file in files if file.stem.lower() == "metadata" and file.suffix.lower() in READERS]
    found = found or sorted([*folder.glob("captions*.json"), *folder.glob("annotations/captions*.json")])
    found = found or [file for file in files if file.name in KARPATHY_FILES or _is_mjhq(file)]
    if len(found) > 1:
        raise ValueError(f"{folder} has several caption files: name one of {', '.join(map(str, found))}")
    return found[0] if found else None


def _folder(folder: Path, source: Source, seen: set[Path]) -> Iterator[Part]:
    """A metadata file speaks for its folder and all below. Otherwise shards, then image files, then subfolders."""
    seen.add(folder.resolve())
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    files = [entry for entry in entries if not entry.is_dir()]
    if listing := _listing(folder, files):
        yield _file(listing, source)
        return
    tars = [file for file in files if file.name.lower().endswith(TAR_SUFFIXES)]
    yield from (_file(file, source) for file in tars)
    for file in files:
        if file.suffix.lower() == ".parquet":
            # img2dataset writes a Parquet file of facts beside each shard, be that a tar file or a folder.
            if (part := _file(file, source)).packed or not (tars or file.with_suffix("").is_dir()):
                yield part
        elif not file.suffix and not file.exists():
            source.warn(f"{file} is a link that leads nowhere")
    names = [file.name for file in files if not (file.suffix == ".png" and is_output(file))]
    yield Part(functools.partial(paired_samples, folder, names, source))
    for entry in filter(Path.is_dir, entries):
        if entry.resolve() in map(Path.resolve, source.exclude):
            source.warn(f"{entry} is not read as data, since this run writes to it")
        elif entry.resolve() not in seen:
            yield from _folder(entry, source, seen)


def read_samples(source: Source) -> Iterator[Sample]:
    """One sample for each caption. What a shard holds that also lies beside it, extracted, comes once."""
    if not isinstance(path := source.data, Path):
        yield from sequence_samples(path, source)
        return
    if not named_parts(path)[0].exists():
        raise FileNotFoundError(f"{source} does not exist")
    parts = list(_folder(path, source, set())) if path.is_dir() else [_file(path, source)]
    loose = [part for part in parts if not part.packed] if any(part.packed for part in parts) else []
    extracted = {(digest_of(sample.read()), sample.caption) for part in loose for sample in part.read()}
    for part in parts:
        for sample in part.read():
            if not (part.packed and extracted and (digest_of(sample.read()), sample.caption) in extracted):
                yield sample


def empty(source: Source) -> NoImages:
    return NoImages(f"{source} is empty: it holds no images in a layout that can be read")
