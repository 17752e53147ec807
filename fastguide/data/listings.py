"""Data sets that one file lists: a table, a Parquet shard, or COCO's captions."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from fastguide.data.columns import CAPTION_COLUMNS, FILE_COLUMNS, Row, as_row
from fastguide.data.samples import Sample, Source, from_bytes, from_file
from fastguide.data.tables import Records, binary_columns, json_records, read_json, read_records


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


def _image_of(row: Row) -> Any:
    """The image's bytes if the row holds them, and else its file's name."""
    cells = [row[name] for name in FILE_COLUMNS if row.get(name)]
    # The `datasets` library stores an image as a struct.
    cells = [cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in cells]
    return next((cell for cell in cells if isinstance(cell, bytes)), cells[0] if cells else None)


def holds_images(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and not binary_columns(path).isdisjoint(FILE_COLUMNS)


def _rows(path: Path, records: Records, source: Source) -> Iterator[Sample]:
    shard, folder, failed = holds_images(path), path.parent, 0
    for place, record in records:
        image = _image_of(as_row(record, place))
        if isinstance(image, bytes):
            yield from from_bytes(place, image, source.captions(record, place))
        elif isinstance(image, str):
            yield from from_file(_locate(folder, image, place), source.captions(record, place), place)
        elif shard:  # img2dataset keeps the row of a download that failed
            failed += 1
        else:
            raise ValueError(f"{place}: no image is named. Give it in a column file_name or image")
    if failed:
        source.warn(f"{path}: skipped {failed} row{'s' * (failed > 1)} without an image")


def table_samples(path: Path, source: Source) -> Iterator[Sample]:
    needs = [FILE_COLUMNS, CAPTION_COLUMNS] if source.captioned else [FILE_COLUMNS]
    return _rows(path, read_records(path, source.encoding, needs), source)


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


def json_samples(path: Path, source: Source) -> Iterator[Sample]:
    """COCO's captions, or a list of records such as a table's rows."""
    content = read_json(path, source.encoding)
    if isinstance(content, list):
        return _rows(path, json_records(content, path), source)
    return _coco(path, content, source)
