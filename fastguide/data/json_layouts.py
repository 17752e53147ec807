"""The JSON files that data sets and benchmarks come as, turned into the rows of a table."""

import logging
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastguide.data.columns import FILE_COLUMNS, PROMPT_COLUMNS, as_row, column_name
from fastguide.data.tables import Records

log = logging.getLogger(__name__)


def named_parts(path: Path) -> tuple[Path, list[str]]:
    """The file and the splits or categories that `file.json@train,restval` names. Any other path names none."""
    name, at, parts = path.name.rpartition("@")
    if not (at and name.lower().endswith(".json")) or path.exists():
        return path, []
    return path.with_name(name), [part.strip().lower() for part in parts.split(",")]


def _karpathy(image: dict[str, Any]) -> dict[str, Any]:
    captions = [sentence.get("raw") or " ".join(sentence["tokens"]) for sentence in image["sentences"]]
    name = posixpath.join(image.get("filepath", ""), image["filename"])
    return {"file_name": name, "caption": captions, "split": image.get("split")}


def _keyed(key: str, record: dict[str, Any]) -> dict[str, Any]:
    """MJHQ's key is the name of a JPEG file, in a folder for its category."""
    if not (row := as_row(record, key)).keys().isdisjoint(FILE_COLUMNS):
        return record
    folder = row["category"] if isinstance(row.get("category"), str) else ""
    return record | {"file_name": posixpath.join(folder, key if posixpath.splitext(key)[1] else f"{key}.jpg")}


def _records(content: Any, path: Path) -> list[Any]:
    match content:
        case list():
            return content
        case {"annotations": list(notes)}:  # COCO
            return notes
        case {"images": [{"sentences": _}, *_] as images}:
            try:
                return list(map(_karpathy, images))
            except (KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"{path} is not a Karpathy split ({type(error).__name__}: {error})") from error
        case dict() if all(isinstance(value, dict) for value in content.values()):
            return [_keyed(key, record) for key, record in content.items()]
        case dict() if all(type(v) is list and column_name(k) not in PROMPT_COLUMNS for k, v in content.items()):
            return [  # HPSv2, with a list for each style
                {"category": key} | (item if isinstance(item, dict) else {"prompt": item})
                for key, items in content.items()
                for item in items
            ]
    return [content]


def _parts_of(record: Any, columns: tuple[str, ...] = ("split", "category")) -> set[str]:
    row = as_row(record, "") if isinstance(record, dict) else {}
    return {str(row[name]).strip().lower() for name in columns if row.get(name)}


def json_records(content: Any, path: Path, parts: Sequence[str], warn: Callable[[str], None] = log.warning) -> Records:
    """Those of the splits or categories `parts`, or all."""
    records = [(f"{path}, record {number}", record) for number, record in enumerate(_records(content, path), 1)]
    if not parts:
        if len(splits := sorted({part for _, record in records for part in _parts_of(record, ("split",))})) > 1:
            warn(f"{path}: all its splits are read ({', '.join(splits)}). For one alone, name {path.name}@{splits[0]}")
        return iter(records)
    known = {part for _, record in records for part in _parts_of(record)}
    if unknown := [part for part in parts if part not in known]:
        raise ValueError(f"{path} has no split or category {unknown[0]!r}. It has {', '.join(sorted(known)) or 'none'}")
    return (each for each in records if not _parts_of(each[1]).isdisjoint(parts))
