"""Latents and text embeddings on disk, one file each, named by a hash of all that decides their content.

Files appear atomically, so processes and runs can share a cache, and an interrupted fill loses nothing.
"""

import hashlib
import itertools
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from fastguide.data.images import as_bytes
from fastguide.data.samples import Source
from fastguide.data.selection import Pick, Selection
from fastguide.data.split import Split
from fastguide.runtime import processes
from fastguide.runtime.files import write_atomically

VERSION = 1  # of the preprocessing and of the files' content
KEY_BYTES = 16
MEASURED_CAPTIONS = 16  # whose mean size stands for that of all
Tensors = dict[str, Tensor]


class Encoder(Protocol):
    size: int

    def batch_for(self, at_512: int, most: int) -> int: ...
    def encode_images(self, images: Tensor) -> Tensor: ...
    def encode_prompts(self, texts: list[str], negative: bool = False) -> Tensors: ...


def _text_key(caption: str, negative: bool = False) -> bytes:
    return hashlib.sha256(bytes([negative]) + caption.encode()).digest()[:KEY_BYTES]


def _entry(folder: Path, key: bytes) -> Path:
    return folder / key[:1].hex() / f"{key.hex()}.safetensors"


def _store(path: Path, tensors: Tensors, caption: str = "") -> None:
    tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
    write_atomically(path, safetensors.torch.save(tensors, {"caption": caption}))


def _is_whole(path: Path) -> bool:
    """An entry that is empty, cut short or overwritten counts as missing, and is encoded again."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "caption" in (file.metadata() or {})
    except (safetensors.SafetensorError, FileNotFoundError):
        return False


def _load(path: Path) -> Tensors:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise ValueError(f"the cache entry {path} was damaged or deleted: --resume encodes it again") from error


@dataclass(frozen=True)
class EncodedDataset:
    """(latent, cond) pairs read from the cache."""

    cache: "EncodingCache"
    picks: list[Pick]
    load_ahead: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensors]:
        pick = self.picks[index]
        return _load(_entry(self.cache.latents, pick.digest))["latent"], self.cache.prompt(_text_key(pick.caption))


class EncodingCache:
    def __init__(self, root: Path, images_key: str, text_key: str, text_length: int) -> None:
        """The keys stand for the image encoder and the text encoders, each with its settings."""
        self.latents, self.texts = root / f"latents-{VERSION}-{images_key}", root / f"text-{VERSION}-{text_key}"
        self.root, self.text_length = root, text_length

    def prompt(self, key: bytes) -> Tensors:
        """One cond. Its "caption" is the key that `captions` turns back into text."""
        prompt = _load(_entry(self.texts, key))
        if "pooled" not in prompt:  # stored without its padding
            length = len(prompt["tokens"])
            prompt = {"tokens": F.pad(prompt["tokens"], (0, 0, 0, self.text_length - length))}
            prompt["mask"] = torch.arange(self.text_length) < length
        return prompt | {"caption": torch.tensor(list(key), dtype=torch.uint8)}

    def captions(self, keys: Tensor) -> list[str]:
        found = []
        for key in keys.tolist():
            with safetensors.safe_open(_entry(self.texts, bytes(key)), "pt") as file:
                found.append(file.metadata()["caption"])
        return found

    def negative(self, text: str, encoder: Encoder) -> Tensors:
        if not _is_whole(_entry(self.texts, key := _text_key(text, negative=True))):
            self._encode_captions([text], encoder, negative=True)
        return self.prompt(key)

    def _missing(self, picks: Sequence[Pick]) -> tuple[list[Pick], list[str]]:
        images, captions = {pick.digest: pick for pick in picks}, dict.fromkeys(pick.caption for pick in picks)
        return (
            [pick for key, pick in images.items() if not _is_whole(_entry(self.latents, key))],
            [caption for caption in captions if not _is_whole(_entry(self.texts, _text_key(caption)))],
        )

    def _encode_captions(self, captions: Sequence[str], encoder: Encoder, negative: bool = False) -> None:
        encoded = encoder.encode_prompts(list(captions), negative)
        for row, caption in enumerate(captions):
            prompt = {name: value[row] for name, value in encoded.items()}
            prompt = {"tokens": prompt["tokens"][prompt["mask"]]} if "mask" in prompt else prompt
            if not all(value.isfinite().all() for value in prompt.values()):
                raise FloatingPointError("a text encoder returned NaN: try another --dtype")
            _store(_entry(self.texts, _text_key(caption, negative)), prompt, caption)

    def _encode(self, images: Selection, captions: list[str], encoder: Encoder) -> None:
        if not (total := len(images) + len(captions)):
            return
        size = encoder.batch_for(8, 64)
        with tqdm(desc="encoding", total=total, disable=processes.rank() > 0, mininterval=1) as bar:
            for batch in images.batches(size, encoder.size, whole=False) if len(images) else ():
                latents = encoder.encode_images(as_bytes(batch.values()) / 255)
                if not latents.isfinite().all():
                    raise FloatingPointError("the VAE returned NaN: try another --dtype")
                for pick, latent in zip(batch, latents, strict=True):
                    _store(_entry(self.latents, pick.digest), {"latent": latent})
                bar.update(len(batch))
            for texts in itertools.batched(captions, size):
                self._encode_captions(texts, encoder)
                bar.update(len(texts))

    def _check_room(self, chosen: Split, encoder: Encoder) -> None:
        """Says how much will be written, from the size of one latent and a few captions, and refuses too much."""
        images, captions = self._missing(chosen.training + chosen.held_out)
        if not (images or captions):
            return
        needed = len(images) * encoder.encode_images(torch.zeros(1, 3, encoder.size, encoder.size)).nbytes
        if measured := captions[:MEASURED_CAPTIONS]:
            for texts in itertools.batched(measured, encoder.batch_for(8, 64)):
                self._encode_captions(texts, encoder)
            sizes = [_entry(self.texts, _text_key(caption)).stat().st_size for caption in measured]
            needed += len(captions) * sum(sizes) // len(sizes)
        self.root.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.root).free
        statement = (
            f"The run uses {len(chosen.training) + len(chosen.held_out):,} of {chosen.total:,} samples. Encoding "
            f"{len(images):,} images and {len(captions):,} captions adds about {tqdm.format_sizeof(needed, 'B')} "
            f"to {self.root}, which has {tqdm.format_sizeof(free, 'B')} free"
        )
        if needed > free:
            raise OSError(f"{statement}: choose another --cache, or use fewer with --max-samples")
        print(f"{statement}.", file=sys.stderr)

    def fill(self, source: Source, chosen: Split, encoder: Encoder) -> tuple[EncodedDataset, EncodedDataset]:
        """Encodes what is not there yet. Returns the training set and the held-out one, without the broken images."""
        processes.on_first(lambda: self._check_room(chosen, encoder))
        picks = chosen.training + chosen.held_out
        # Each process does its share first, and then finds the rest done, unless it has a cache of its own.
        for share in [picks[processes.rank() :: processes.count()], picks] if processes.count() > 1 else [picks]:
            images, captions = self._missing(share)
            self._encode(Selection(source, images, chosen.broken), captions, encoder)
            processes.wait()
        training, held_out = (
            [pick for pick in side if _is_whole(_entry(self.latents, pick.digest))]
            for side in (chosen.training, chosen.held_out)
        )
        chosen.broken.finish(len(training))
        return EncodedDataset(self, training), EncodedDataset(self, held_out)
