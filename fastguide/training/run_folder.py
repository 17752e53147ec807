"""A run's folder: its lock, its checkpoint and its log. Only the first process touches it."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from filelock import FileLock

from fastguide.runtime.files import StrPath, write_atomically
from fastguide.runtime.locks import lock_folder
from fastguide.runtime.outputs import in_the_way
from fastguide.schedules.base import SETTINGS_FILE, WEIGHTS_FILE, load_schedule
from fastguide.training.behaviour import first_change
from fastguide.training.objective import Tensors, section

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.safetensors"
METRICS_FILE = "metrics.jsonl"
SKETCHES = "behaviour."
FREE_ON_RESUME = ("reward_batch_size",)  # so that a run that ran out of memory can go on
JUDGED_BY_BEHAVIOUR = ("reward", "clip")  # names of files, which may move
# A scheduler may kill a job 30 seconds after SIGTERM, and one step on a large model takes longer.
SECONDS_BETWEEN_SAVES = 30


def _is_our_log(path: Path) -> bool:
    """Whether each line is that of the next step, apart from a last one that a kill has cut short."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        for step, line in enumerate(file, 1):
            start = b'{"step": %d, ' % step
            whole = line.startswith(start) and b'"weight_norm": ' in line and b'"omega": ' in line
            cut = not line.endswith((b"\n", b"}")) and line.startswith(start[: len(line)])
            if not (whole or cut):
                return False
    return True


def refuse_occupied(folder: Path, resume: bool) -> None:
    """Refuses a folder in which a run would replace anything but its own files."""
    started = os.path.lexists(folder / CHECKPOINT_FILE)
    if started and not resume:
        raise FileExistsError(f"{folder} already holds a run: resume it (--resume), or choose another folder")
    if os.path.lexists(folder / SETTINGS_FILE):
        if not (started and load_schedule(folder).provenance.training):
            raise FileExistsError(f"{folder} already holds a schedule: choose another folder")
    elif not started and os.path.lexists(folder / WEIGHTS_FILE):
        raise in_the_way(folder / WEIGHTS_FILE)
    if os.path.lexists(folder / METRICS_FILE) and not _is_our_log(folder / METRICS_FILE):
        raise in_the_way(folder / METRICS_FILE)


def _header(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fastguide"])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is truncated, or not a fastguide checkpoint ({error})") from error
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {header['format_version']}, newer than this release: upgrade fastguide")
    return header


def started_with(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`, which are none if it has no checkpoint."""
    return _header(path)["identity"] if (path := folder / CHECKPOINT_FILE).exists() else {}


class RunFolder:
    def __init__(self, path: StrPath, identity: dict[str, Any], observe: Callable[[], tuple[Tensors, str]]) -> None:
        """A checkpoint resumes only under the same `identity`, the run's settings, and `behaviour.observe()`."""
        identity = {name: value for name, value in identity.items() if name not in FREE_ON_RESUME}
        self.path, self.identity, self.observe = Path(path), json.loads(json.dumps(identity)), observe
        self.sketches, self.machine = observe()
        self.lock: FileLock | None = None
        self.saved_at = time.monotonic()

    def open(self, resume: bool) -> tuple[int, Tensors]:
        """Locks the folder. Returns the number of steps already taken, and the state after them."""
        self.lock = lock_folder(self.path)
        refuse_occupied(self.path, resume)
        for leftover in self.path.glob(f".????????.{CHECKPOINT_FILE}"):  # of a run killed while it was saving
            leftover.unlink()
        step, tensors = self._read_checkpoint() if (self.path / CHECKPOINT_FILE).exists() else (0, {})
        log = self.path / METRICS_FILE
        write_atomically(log, "".join(log.read_text().splitlines(keepends=True)[:step]) if log.exists() else "")
        return step, tensors

    def _read_checkpoint(self) -> tuple[int, Tensors]:
        path = self.path / CHECKPOINT_FILE
        header = _header(path)
        tensors = safetensors.torch.load(path.read_bytes())
        self._refuse_another_run(header, section(tensors, SKETCHES))
        return header["step"], {name: value for name, value in tensors.items() if not name.startswith(SKETCHES)}

    def _refuse_another_run(self, header: dict[str, Any], sketches: Tensors) -> None:
        # A setting that a later release adds is absent from the checkpoint, and is not compared. Release 0.1 kept no
        # sketches, and a pipeline's "data" and "samples" there describe the whole folder, in the order of its files.
        identity = header["identity"]
        skipped = JUDGED_BY_BEHAVIOUR if sketches else ("data", "samples") if "data" in identity else ()
        changed = [f"{k} was {v!r}" for k, v in identity.items() if k not in skipped and self.identity.get(k) != v]
        if changed:
            raise ValueError(f"cannot resume {self.path} with other settings or data: {', '.join(changed)}")
        same_machine = bool(self.machine) and self.machine == header.get("machine")
        if sketches and (name := first_change(sketches, self.sketches, same_machine, lambda: self.observe()[0])):
            raise ValueError(
                f"cannot resume {self.path}: the {name} is not what the run started with. Restore it, or choose "
                "another folder"
            )

    def log(self, figures: dict[str, float]) -> None:
        with (self.path / METRICS_FILE).open("a") as file:
            file.write(json.dumps(figures) + "\n")

    def overdue(self) -> bool:
        return time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES

    def save(self, step: int, tensors: Tensors) -> None:
        header = {"format_version": FORMAT_VERSION, "step": step, "identity": self.identity, "machine": self.machine}
        tensors = tensors | {SKETCHES + name: value for name, value in self.sketches.items()}
        tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        content = safetensors.torch.save(tensors, {"fastguide": json.dumps(header)})
        write_atomically(self.path / CHECKPOINT_FILE, content)
        self.saved_at = time.monotonic()

    def close(self) -> None:
        if self.lock is not None:
            self.lock.release()
