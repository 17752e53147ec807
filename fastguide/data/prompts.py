"""Lists of prompts."""

from pathlib import Path

from fastguide.data import DEFAULT_ENCODING
from fastguide.data.columns import PROMPT_COLUMNS, as_row, captions_of, clean
from fastguide.data.tables import READERS, json_records, read_json, read_records
from fastguide.data.text import read_lines

PLAIN_SUFFIXES = ("", ".txt", ".text", ".lst", ".list", ".prompts")


def _read(path: Path, encoding: str) -> list[str]:
    suffix = path.suffix.lower()
    if suffix in PLAIN_SUFFIXES:
        return [prompt for line in read_lines(path, encoding) if (prompt := clean(line))]
    if suffix == ".json":
        records = json_records(read_json(path, encoding), path)
    elif suffix in READERS:
        records = read_records(path, encoding, [PROMPT_COLUMNS])
    else:
        raise ValueError(f"{path} is not a kind of prompt file: save it as .txt, .json, {', '.join(READERS)}")
    rows = ((place, {"prompt": each} if isinstance(each, str) else as_row(each, place)) for place, each in records)
    return [prompt for place, row in rows for prompt in captions_of(row, place, PROMPT_COLUMNS)]


def read_prompts(path: Path, encoding: str = DEFAULT_ENCODING) -> list[str]:
    """The lines of a plain text file, or the prompts in a table or a JSON file."""
    if not (prompts := _read(path, encoding)):
        raise ValueError(f"{path} holds no prompts")
    return prompts
