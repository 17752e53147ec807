"""Each batch's scores, in a file named by a hash of all that decides them.

So a rerun resumes, processes share their work, and a changed setting can never pick up another's results.
"""

import contextlib
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from fastguide.runtime.files import write_atomically

log = logging.getLogger(__name__)


def _checksum(tensors: dict[str, Tensor]) -> dict[str, str]:
    return {"sha256": hashlib.sha256(safetensors.torch.save(tensors)).hexdigest()}


@dataclass(frozen=True)
class Parts:
    """Tensors by key. A file that is damaged counts as missing."""

    folder: Path

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def __setitem__(self, key: str, tensors: dict[str, Tensor]) -> None:
        tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
        write_atomically(self._path(key), safetensors.torch.save(tensors, _checksum(tensors)))

    def __getitem__(self, key: str) -> dict[str, Tensor]:
        return safetensors.torch.load(self._path(key).read_bytes())

    def __contains__(self, key: str) -> bool:
        if not self._path(key).exists():
            return False
        with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(self._path(key), "pt") as file:
            if file.metadata() == _checksum(self[key]):
                return True
        log.warning("%s is damaged, so its batch is measured again", self._path(key))
        return False
