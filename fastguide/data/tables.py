"""The records of a CSV, TSV, JSON Lines or Parquet file, one at a time, and those of a JSON file."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastguide.data.columns import ID_COLUMNS, column_name
from fastguide.data.delimited import Needs, delimited_rows
from fastguide.data.text import read_lines, read_text

Records = Iterator[tuple[str, Any]]  # each with the place where it stands


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}: not JSON ({error})") from error


def _json_lines(path: Path, encoding: str, needs: Needs) -> Records:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield (place := f"{path}, line {number}"), parse_json(line, place)


def read_json(path: Path, encoding: str) -> Any:
    """A file with a value on each line, as the `datasets` library writes under this suffix, gives their list."""
    try:
        return parse_json(read_text(path, encoding), str(path))
    except ValueError as error:
        if getattr(error.__cause__, "msg", None) != "Extra data":
            raise
    return [record for _, record in _json_lines(path, encoding, ())]


def _open_parquet(path: Path) -> Any:
    import pyarrow.parquet

    try:  # by default a whole row group is read at once, and many writers make only one
        return pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is truncated or not Parquet ({error})") from error


def binary_columns(path: Path) -> set[str]:
    """The columns of a Parquet file that hold bytes, alone or within a struct."""
    with _open_parquet(path) as file:
        raw = (each for each in file.schema if each.physical_type == "BYTE_ARRAY" and each.logical_type.type == "NONE")
        return {column_name(column.path.partition(".")[0]) for column in raw}


def _parquet(path: Path, encoding: str, needs: Needs) -> Records:
    import pyarrow

    with _open_parquet(path) as file:
        wanted = {*itertools.chain(*needs), *ID_COLUMNS}
        columns = [name for name in file.schema_arrow.names if column_name(name) in wanted]
        try:
            batches = file.iter_batches(16, columns=columns or None, use_threads=False)
            for number, row in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"{path}, row {number}", row
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is damaged ({error})") from error


READERS = {
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
}


def read_records(path: Path, encoding: str, needs: Needs) -> Records:
    return READERS[path.suffix.lower()](path, encoding, needs)
