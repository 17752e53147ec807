"""Data sets that one file lists: a table, a Parquet shard, or a JSON file."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from fastguide.data import NoImages
from fastguide.data.columns import CAPTION_COLUMNS, FILE_COLUMNS, Row, as_row
from fastguide.data.json_layouts import json_records
from fastguide.data.samples import Sample, Source, from_bytes, from_file
from fastguide.data.tables import Records, binary_columns, read_json, read_records


def _relative(folder: Path, name: str, place: str) -> tuple[str, ...]:
    """The parts of the path from `folder` to the file that a listing calls `name`."""
    path = Path(os.path.normpath(name.strip().replace("\\", "/")))
    if path.is_absolute():  # which may reach the folder through a link
        root = folder.resolve()
        path = next((path.relative_to(parent) for parent in path.parents if parent.resolve() == root), path)
    if path.anchor or PureWindowsPath(name).is_absolute() or ".." in path.parts:
        raise ValueError(f"{place}: {name} points outside its folder")
    return path.parts


def _locate(folder: Path, name: str, place: str) -> Path:
    """macOS stores an accent apart from its letter, where a table usually has them as one character."""
    for part in _relative(folder, name, place):
        if not part.isascii():
            forms = (part, *(unicodedata.normalize(form, part) for form in ("NFC", "NFD")))
            spellings = (*forms, *(os.fsdecode(form.encode(errors="replace")) for form in forms))  # in any locale
            part = next((each for each in spellings if (folder / each).exists()), part)
        folder = folder / part
    return folder


def _is_image(cell: Any) -> bool:
    """A file's bytes, a PIL image, an array or a tensor."""
    return bool(cell) if isinstance(cell, bytes) else hasattr(cell, "size")


def image_of(row: Row) -> Any:
    """The image's bytes or pixels if the row holds them, and else its file's name."""
    cells = [cell for name in FILE_COLUMNS if (cell := row.get(name)) is not None and (_is_image(cell) or cell)]
    # The `datasets` library stores an image as a struct.
    cells = [cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in cells]
    return next((cell for cell in cells if _is_image(cell)), cells[0] if cells else None)


def holds_images(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and not binary_columns(path).isdisjoint(FILE_COLUMNS)


def _root(listing: Path, first: str, place: str) -> Path:
    """The folder that a JSON file's names start from, which a download may have put one level away."""
    here = listing.parent
    for folder in (here, *[here.absolute().parent] * (here.absolute().name == "annotations")):
        if _locate(folder, first, place).is_file():
            return folder
        inside = () if Path(first).is_absolute() else sorted(folder.iterdir())
        found = [each for each in inside if os.path.isfile(_locate(each, first, place))]
        if len(found) > 1:
            raise ValueError(f"{place}: {first} is in both {found[0]} and {found[1]}. Move {listing.name} into one")
        if found:
            return found[0]
    return here


def _rows(path: Path, records: Records, source: Source, folder: Path | None) -> Iterator[Sample]:
    """Without a `folder`, the first image shows which one the names start from."""
    shard, failed = holds_images(path), 0
    for place, record in records:
        image = None if isinstance(record, str) else image_of(as_row(record, place))
        if isinstance(image, bytes):
            yield from from_bytes(place, image, source.captions(record, place))
        elif isinstance(image, str):
            folder = folder or _root(path, image, place)
            yield from from_file(_locate(folder, image, place), source.captions(record, place), place)
        elif shard:  # img2dataset keeps the row of a download that failed
            failed += 1
        else:
            raise NoImages(f"{place}: no image is named. Give it in a column file_name or image")
    if failed:
        source.warn(f"{path}: skipped {failed} row{'s' * (failed > 1)} without an image")


def table_samples(path: Path, source: Source) -> Iterator[Sample]:
    needs = [FILE_COLUMNS, CAPTION_COLUMNS] if source.captioned else [FILE_COLUMNS]
    return _rows(path, read_records(path, source.encoding, needs), source, path.parent)


def _coco(path: Path, content: Any, source: Source) -> Iterator[Sample]:
    try:
        names = {image["id"]: image["file_name"].strip() for image in content["images"]}
        notes = [(names[note["image_id"]], note) for note in content["annotations"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a COCO captions file ({type(error).__name__}: {error})") from error
    if not notes:
        return
    split, here, first = path.stem.rpartition("_")[2], path.absolute().parent, notes[0][0]
    if Path(first).is_absolute():
        folder = here.parent if here.name == "annotations" else here
    else:
        folders = [root / name for root in (here, here.parent) for name in (split, f"images/{split}", "images", "")]
        folder = next((each for each in folders if _locate(each, first, str(path)).is_file()), here.parent / split)
    for name, note in notes:
        place = f"{path}, annotation {note.get('id')}"
        yield from from_file(_locate(folder, name, place), source.captions(note, place), place)


def json_samples(path: Path, source: Source, parts: Sequence[str]) -> Iterator[Sample]:
    """`parts` is as in `json_records`."""
    content = read_json(path, source.encoding)
    if isinstance(content, dict) and ("annotations" in content or not content) and not parts:
        return _coco(path, content, source)
    return _rows(path, json_records(content, path, parts, source.warn), source, None)
