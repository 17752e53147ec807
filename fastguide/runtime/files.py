"""Writing files so that a crash or a full disk leaves the old content whole."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

StrPath = str | os.PathLike[str]
# Each is told of a finished file, and of the path that it is about to get.
before_replacing: ContextVar[tuple[Callable[[Path, Path], None], ...]] = ContextVar("before_replacing", default=())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once the block has ended without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        for listener in before_replacing.get():
            listener(temporary, path)
        temporary.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def prepare_folder(folder: Path) -> None:
    """Creates `folder` and writes to it, so that an unwritable one fails before the work and not after."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        raise OSError(f"cannot write to {folder}: {error.strerror}") from error
