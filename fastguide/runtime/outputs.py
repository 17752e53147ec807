"""Telling our own files in an output folder from the user's, which are never replaced."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastguide.runtime.files import before_replacing, write_atomically

LEDGER_FILE = ".fastguide-outputs.json"  # the hash of each file that a command wrote, and may write again
COMING = " (coming)"  # after a name there: the hash of what is about to replace that file


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _ledger(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / LEDGER_FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _in_ledger(folder: Path, name: str) -> bool:
    recorded = {_ledger(folder).get(key) for key in (name, name + COMING)} - {None}
    return bool(recorded) and (folder / name).is_file() and _digest(folder / name) in recorded


def in_the_way(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} is in the way, and is not fastguide's to replace: move it, or choose another folder"
    )


def refuse_foreign(folder: Path, names: Sequence[str]) -> None:
    """Refuses a folder in which one of `names` is anything but what `own_files` last left there."""
    for name in names:
        if os.path.lexists(folder / name) and not _in_ledger(folder, name):
            raise in_the_way(folder / name)


@contextlib.contextmanager
def own_files(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """The block may write, replace or delete these files of `folder`. What it leaves is recorded as ours.

    Each file is recorded before it takes its place, so that a command that is killed still knows it next time.
    """

    def record(coming: dict[str, str], present: Sequence[str]) -> None:
        if entries := {name: _digest(folder / name) for name in present if (folder / name).is_file()} | coming:
            write_atomically(folder / LEDGER_FILE, json.dumps(_ledger(folder) | entries))

    def announce(temporary: Path, path: Path) -> None:
        for name in (name for name in names if folder / name == path):
            record({name + COMING: _digest(temporary)}, [name])

    refuse_foreign(folder, names)
    token = before_replacing.set((*before_replacing.get(), announce))
    try:
        yield
    finally:
        before_replacing.reset(token)
        record({}, names)


def is_training_picture(path: Path) -> bool:
    return path.parent.name == "pictures" and bool(re.fullmatch(r"\d{6,}-(samples|omega)\.png", path.name))


def is_output(path: Path) -> bool:
    """Whether a command wrote this file. In a data folder that also holds a run's output, it is not data."""
    return is_training_picture(path) or _in_ledger(path.parent, path.name)
