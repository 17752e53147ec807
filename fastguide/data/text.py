"""Users' text files. Their encoding is declared, by a byte order mark or by the user, and never guessed."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from bs4.dammit import EncodingDetector

from fastguide.data import DEFAULT_ENCODING

MAX_TEXT_BYTES = 1 << 30
FENCE = re.compile(r"```\w*\s*")  # around what was pasted from a chat or a README

# No text holds NUL, so it can mark what does not decode. A strict decoder's error would not tell the line.
codecs.register_error("fastguide.mark", lambda error: ("\0", error.end))


def _lines(file: io.BufferedReader, name: str, encoding: str) -> Iterator[str]:
    head = file.peek(4)[:4]
    rest, declared = EncodingDetector.strip_byte_order_mark(head)
    file.read(len(head) - len(rest))
    with io.TextIOWrapper(file, declared or encoding, "fastguide.mark") as text:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise ValueError(
                    f"{name}, line {number}: not {declared or encoding} text, or it holds a NUL. Save it as UTF-8, "
                    "or name its encoding with --encoding, such as cp1252, shift_jis or gbk"
                )
            yield "\n" if FENCE.fullmatch(line) else line.lstrip("\ufeff")  # files joined end to end repeat their mark


def read_lines(path: Path, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    """One line at a time, each ending as on Unix."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than {MAX_TEXT_BYTES >> 30} GiB: split it, or store it as Parquet")
    with path.open("rb") as file:
        yield from _lines(file, str(path), encoding)


def read_text(path: Path, encoding: str = DEFAULT_ENCODING) -> str:
    return "".join(read_lines(path, encoding))


def decode(content: bytes, name: str, encoding: str = DEFAULT_ENCODING) -> str:
    return "".join(_lines(io.BufferedReader(io.BytesIO(content)), name, encoding))
