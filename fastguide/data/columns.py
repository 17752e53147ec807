"""What the columns of a table are called, and the captions in a row."""

import functools
from typing import Any

CAPTION_COLUMNS = ("text", "caption", "prompt", "prompts", "captions", "prompt_en", "txt")
PROMPT_COLUMNS = ("prompt", "prompts", "prompt_en", "text", "caption", "captions", "txt")
FILE_COLUMNS = ("file_name", "filename", "image", "image_path", "file", "path", "jpg", "png", "webp")
ID_COLUMNS = ("item_id", "id")

Row = dict[str, Any]


@functools.lru_cache(256)
def column_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def as_row(value: Any, place: str) -> Row:
    """A JSON object, with lower-case column names."""
    if not isinstance(value, dict):
        raise ValueError(f"{place}: expected a JSON object")
    return {column_name(name): cell for name, cell in value.items()}


def clean(caption: str) -> str:
    return " ".join(caption.split())


def captions_of(row: Row, place: str, columns: tuple[str, ...] = CAPTION_COLUMNS) -> list[str]:
    """The caption, or list of captions, in the first of `columns` that the row has."""
    column = next((name for name in columns if name in row), None)
    if column is None:
        raise ValueError(f"{place}: no caption column. Name one text, caption or prompt")
    values = row[column] if isinstance(row[column], list) else [row[column]]
    if wrong := [value for value in values if not isinstance(value, str | None)]:
        raise ValueError(f"{place}: the caption {wrong[0]!r:.40} is not a string")
    captions = [caption for value in values if value and (caption := clean(value))]
    if not captions:
        raise ValueError(f"{place}: the caption is missing")
    try:
        "".join(captions).encode()
    except UnicodeEncodeError:  # JSON can spell it, and no tokenizer takes it
        raise ValueError(f"{place}: the caption holds half of a character, such as an emoji cut in two") from None
    return captions
