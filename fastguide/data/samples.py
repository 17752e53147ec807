"""Where a data set is, and what every layout's reader makes of it."""

import functools
import hashlib
import io
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from fastguide.data import DEFAULT_ENCODING
from fastguide.data.columns import as_row, captions_of
from fastguide.data.images import MAX_BYTES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A folder or file of images, or a sequence of them, and how to read it."""

    data: Path | Sequence[Any]
    encoding: str = DEFAULT_ENCODING  # of the text files that have no byte order mark
    exclude: tuple[Path, ...] = ()  # folders that may lie inside it and are not data, such as a run's output
    captioned: bool = True  # if not, no caption is read, and each is ""
    warned: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __str__(self) -> str:
        return str(self.data) if isinstance(self.data, Path) else "the data"

    def warn(self, message: str) -> None:
        """Once, however often the data is read."""
        if message not in self.warned:
            self.warned.add(message)
            log.warning("%s", message)

    def captions(self, record: Any, place: str) -> list[str]:
        return captions_of(as_row(record, place), place) if self.captioned else [""]


class Sample(NamedTuple):
    """An image with one of its captions. Those of one file, or of one row of a shard, share their `name`."""

    name: str
    caption: str
    open: Callable[[], IO[bytes]]

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def refuse_size(name: Any, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{name} is larger than {MAX_BYTES >> 20} MiB")


def require_file(path: Path, what: str) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{what} is missing{': its link leads nowhere' * path.is_symlink()}")


def from_file(path: Path, captions: list[str], place: str) -> Iterator[Sample]:
    require_file(path, f"{place}: the image {path}")
    refuse_size(path, path.stat().st_size)
    return (Sample(str(path), caption, lambda: path.open("rb")) for caption in captions)


def from_bytes(name: str, content: bytes, captions: list[str]) -> Iterator[Sample]:
    return (Sample(name, caption, functools.partial(io.BytesIO, content)) for caption in captions)
