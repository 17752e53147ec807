"""Rows of CSV, TSV, JSON Lines and Parquet files, as people and spreadsheets save them."""

import csv
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

CAPTION_COLUMNS = ("text", "caption", "prompt", "prompts")
MAX_TEXT_BYTES = 1 << 30
HEADER_SEARCH_LINES = 30

Row = dict[str, Any]


def decode(content: bytes) -> str:
    """Text in UTF-8, in UTF-16 with its byte order mark, or in Windows-1252."""
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return io.StringIO(text, newline=None).read()


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than {MAX_TEXT_BYTES >> 30} GiB: split it, or store it as Parquet")
    if "\0" in (text := decode(path.read_bytes())):
        raise ValueError(f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte order mark")
    return text


def _key(name: Any) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def _filled(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """The header's line and separator. Titles and Excel's `sep=` line may stand above it."""
    preferred = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    found = []
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for separator in preferred:
            cells = _filled(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            if any(_key(cell) in CAPTION_COLUMNS for cell in cells):
                found.append((len(cells), -number, separator))
    if not found:
        raise ValueError(f"{path} has no header with a caption column: name one text, caption or prompt")
    _, number, separator = max(found, key=lambda candidate: candidate[:2])  # a title "Prompts" has fewer cells
    return -number, separator


def _delimited(path: Path) -> Iterator[tuple[str, Row]]:
    lines = io.StringIO(read_text(path)).readlines()
    start, separator = _find_header(lines, path)

    def parse(**dialect: Any) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True, **dialect)
        try:
            yield from ((start + reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise ValueError(f"{path}, line {start + reader.line_num}: {error}. Check its quotation marks") from error

    try:
        rows = list(parse())
    except ValueError:
        if separator != "\t":
            raise
        rows = list(parse(quoting=csv.QUOTE_NONE))  # in PartiPrompts a quotation mark is just text
    header = [_key(cell) for cell in _filled(rows[0][1])]
    for line, cells in rows[1:]:
        if len(cells := _filled(cells)) > len(header):
            raise ValueError(
                f"{path}, line {line}: more cells than the header. Quote a caption that holds {separator!r}"
            )
        if cells and [_key(cell) for cell in cells] != header:  # files joined end to end repeat their header
            yield f"{path}, line {line}", dict(itertools.zip_longest(header, cells, fillvalue=""))


def _json_lines(path: Path) -> Iterator[tuple[str, Row]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: not JSON ({error})") from error
            yield f"{path}, line {number}", row


def _parquet(path: Path) -> Iterator[tuple[str, Row]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(64)
        for number, row in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is truncated or not Parquet ({error})") from error


READERS = {".csv": _delimited, ".tsv": _delimited, ".jsonl": _json_lines, ".parquet": _parquet}


def as_row(value: Any, place: str) -> Row:
    """`value` with lower-case column names."""
    if not isinstance(value, dict):
        raise ValueError(f"{place}: expected a JSON object")
    return {_key(name): cell for name, cell in value.items()}


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row, with lower-case column names, and where it stands."""
    for place, row in READERS[path.suffix.lower()](path):
        yield place, as_row(row, place)


def clean(caption: str) -> str:
    return " ".join(caption.split())


def captions_of(row: Row, place: str) -> list[str]:
    """The row's caption, or its list of them."""
    columns = [name for name in (*CAPTION_COLUMNS, "txt") if name in row]
    if not columns:
        raise ValueError(f"{place}: no caption column. Name one text, caption or prompt")
    value = row[columns[0]]
    captions = [clean(each) for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
    if not any(captions):
        raise ValueError(f"{place}: the caption is missing")
    return [caption for caption in captions if caption]


def read_prompts(path: Path) -> list[str]:
    """A table's caption column, or the lines of any other file."""
    if path.suffix.lower() in READERS:
        prompts = [caption for place, row in read_rows(path) for caption in captions_of(row, place)]
    else:
        prompts = [prompt for line in read_text(path).split("\n") if (prompt := clean(line))]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts
