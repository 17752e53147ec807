"""A run's folder: its lock, its checkpoint and its log. Only the first process touches it."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from filelock import FileLock

from fastguide.runtime.files import StrPath, write_atomically
from fastguide.runtime.locks import lock_folder
from fastguide.schedules.base import SETTINGS_FILE
from fastguide.training.objective import Tensors

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.safetensors"
METRICS_FILE = "metrics.jsonl"
FREE_ON_RESUME = ("reward_batch_size",)  # so that a run that ran out of memory can go on


def refuse_existing_run(folder: Path, resume: bool) -> None:
    started = (folder / CHECKPOINT_FILE).exists()
    if started and not resume:
        raise FileExistsError(f"{folder} already holds a run: resume it (--resume), or choose another folder")
    if not started and (folder / SETTINGS_FILE).exists():
        raise FileExistsError(f"{folder} already holds a schedule: choose another folder")


class RunFolder:
    def __init__(self, path: StrPath, identity: dict[str, Any]) -> None:
        """`identity` is all that decides the run's result. A checkpoint resumes only under the same."""
        identity = {name: value for name, value in identity.items() if name not in FREE_ON_RESUME}
        self.path, self.identity = Path(path), json.loads(json.dumps(identity))
        self.lock: FileLock | None = None

    def open(self, resume: bool) -> tuple[int, Tensors]:
        """Locks the folder. Returns the number of steps already taken, and the state after them."""
        self.lock = lock_folder(self.path)
        refuse_existing_run(self.path, resume)
        for leftover in self.path.glob(f".????????.{CHECKPOINT_FILE}"):  # of a run killed while it was saving
            leftover.unlink()
        step, tensors = self._read_checkpoint() if (self.path / CHECKPOINT_FILE).exists() else (0, {})
        log = self.path / METRICS_FILE
        write_atomically(log, "".join(log.read_text().splitlines(keepends=True)[:step]) if log.exists() else "")
        return step, tensors

    def _read_checkpoint(self) -> tuple[int, Tensors]:
        path = self.path / CHECKPOINT_FILE
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["fastguide"])
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise ValueError(f"{path} is truncated, or not a fastguide checkpoint ({error})") from error
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format {header['format_version']}, newer than this release: upgrade fastguide"
            )
        # A setting that a later release adds is absent from the checkpoint, and is not compared.
        if changed := [f"{k} was {v!r}" for k, v in header["identity"].items() if self.identity.get(k) != v]:
            raise ValueError(f"cannot resume {self.path} with other settings or data: {', '.join(changed)}")
        return header["step"], safetensors.torch.load(path.read_bytes())

    def log(self, figures: dict[str, float]) -> None:
        with (self.path / METRICS_FILE).open("a") as file:
            file.write(json.dumps(figures) + "\n")

    def save(self, step: int, tensors: Tensors) -> None:
        header = json.dumps({"format_version": FORMAT_VERSION, "step": step, "identity": self.identity})
        tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        write_atomically(self.path / CHECKPOINT_FILE, safetensors.torch.save(tensors, {"fastguide": header}))

    def close(self) -> None:
        if self.lock is not None:
            self.lock.release()
