"""Lists of prompts."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from fastguide.data import DEFAULT_ENCODING
from fastguide.data.columns import ID_COLUMNS, PROMPT_COLUMNS, as_row, captions_of, clean
from fastguide.data.json_layouts import json_records, named_parts
from fastguide.data.tables import READERS, Records, read_json, read_records
from fastguide.data.text import read_lines

log = logging.getLogger(__name__)

PLAIN_SUFFIXES = ("", ".txt", ".text", ".lst", ".list", ".prompts")


def _lines(path: Path, encoding: str) -> list[str]:
    return [prompt for line in read_lines(path, encoding) if (prompt := clean(line))]


def _of_records(records: Records, path: Path) -> Iterator[str]:
    """Rows with one id and one prompt count once, since DPG-Bench and TIFA have a row for each question about it."""
    seen, repeats = set(), 0
    for place, record in records:
        row = {"prompt": record} if isinstance(record, str) else as_row(record, place)
        prompts = captions_of(row, place, PROMPT_COLUMNS)
        name = next((str(row[column]).strip() for column in ID_COLUMNS if row.get(column) is not None), "") or place
        if (key := (name, *prompts)) in seen:
            repeats += 1
        else:
            seen.add(key)
            yield from prompts
    if repeats:
        log.warning("%s: %d rows repeat the id and the prompt of an earlier one, and are left out", path, repeats)


def _of_file(path: Path, parts: list[str], encoding: str) -> list[str]:
    suffix = path.suffix.lower()
    if suffix in PLAIN_SUFFIXES:
        return _lines(path, encoding)
    if suffix == ".json":
        return list(_of_records(json_records(read_json(path, encoding), path, parts), path))
    if suffix in READERS:
        return list(_of_records(read_records(path, encoding, [PROMPT_COLUMNS]), path))
    raise ValueError(f"{path} is not a kind of prompt file: save it as .txt, .json, {', '.join(READERS)}")


def _only_line(path: Path, encoding: str) -> str:
    if len(lines := _lines(path, encoding)) != 1:
        raise ValueError(
            f"{path} has {len(lines)} lines, and in a folder each text file is one prompt on one line. To read a "
            "prompt from each line, name the file itself"
        )
    return lines[0]


def _by_number(path: Path) -> list[str | int]:
    """So that 2.txt comes before 10.txt."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]


def _of_folder(folder: Path, encoding: str) -> list[str]:
    """Its text files, or if it has none, its tables and JSON files."""
    files = sorted((path for path in folder.iterdir() if not (path.is_dir() or path.name[0] == ".")), key=_by_number)
    if texts := [path for path in files if path.suffix.lower() in (".txt", ".caption")]:
        return [_only_line(path, encoding) for path in texts]
    listings = (path for path in files if path.suffix.lower() in (".json", *READERS))
    return [prompt for path in listings for prompt in _of_file(path, [], encoding)]


def read_prompts(path: Path, encoding: str = DEFAULT_ENCODING) -> list[str]:
    """The lines of a plain text file, the prompts in a table or a JSON file, or those of a folder's files."""
    if not (prompts := _of_folder(path, encoding) if path.is_dir() else _of_file(*named_parts(path), encoding)):
        raise ValueError(f"{path} holds no prompts")
    return prompts
