"""Latents and text embeddings on disk, one file each, named by a hash of all that decides their content.

Files appear atomically, so processes and runs can share a cache, and an interrupted fill loses nothing.
"""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor
from tqdm.auto import tqdm

from fastguide.data import images
from fastguide.data.sources import Sample, in_batches, read_samples
from fastguide.runtime import processes
from fastguide.runtime.files import write_atomically

VERSION = 1  # of the preprocessing and of the files' content
KEY_BYTES = 16
Tensors = dict[str, Tensor]


class Encoder(Protocol):
    size: int

    def batch_for(self, at_512: int, most: int) -> int: ...
    def encode_images(self, images: Tensor) -> Tensor: ...
    def encode_prompts(self, texts: list[str], negative: bool = False) -> Tensors: ...


def _key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:KEY_BYTES]


def _entry(folder: Path, key: bytes) -> Path:
    return folder / key[:1].hex() / f"{key.hex()}.safetensors"


def _store(path: Path, tensors: Tensors, caption: str = "") -> None:
    tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
    write_atomically(path, safetensors.torch.save(tensors, {"caption": caption}))


def _load(path: Path) -> Tensors:
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"the cache entry {path} is damaged: delete it, and run again") from error


class EncodedDataset:
    """(latent, cond) pairs read from the cache. Even the list of them is on disk."""

    def __init__(self, cache: "EncodingCache") -> None:
        self.cache, self.count, self.hash = cache, 0, hashlib.sha256()
        self.index = tempfile.TemporaryFile(dir=cache.latents, buffering=0)  # noqa: SIM115

    def append(self, image_key: bytes, text_key: bytes) -> None:
        self.index.write(image_key + text_key)
        self.hash.update(image_key + text_key)
        self.count += 1

    @property
    def digest(self) -> str:
        return self.hash.hexdigest()[:24]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensors]:
        self.index.seek(range(self.count)[index] * 2 * KEY_BYTES, os.SEEK_SET)
        keys = self.index.read(2 * KEY_BYTES)
        return _load(_entry(self.cache.latents, keys[:KEY_BYTES]))["latent"], self.cache.prompt(keys[KEY_BYTES:])


class EncodingCache:
    def __init__(self, root: Path, images_key: str, text_key: str, text_length: int) -> None:
        """The keys stand for the image encoder and the text encoders, each with its settings."""
        self.latents, self.texts = root / f"latents-{VERSION}-{images_key}", root / f"text-{VERSION}-{text_key}"
        self.text_length = text_length
        self.latents.mkdir(parents=True, exist_ok=True)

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

    def _ensure_texts(self, captions: Iterable[str], encoder: Encoder, negative: bool = False) -> list[bytes]:
        keyed = [(_key(bytes([negative]) + caption.encode()), caption) for caption in captions]
        if missing := {key: caption for key, caption in keyed if not _entry(self.texts, key).exists()}:
            encoded = encoder.encode_prompts(list(missing.values()), negative)
            for row, (key, caption) in enumerate(missing.items()):
                prompt = {name: value[row] for name, value in encoded.items()}
                _store(
                    _entry(self.texts, key),
                    {"tokens": prompt["tokens"][prompt["mask"]]} if "mask" in prompt else prompt,
                    caption,
                )
        return [key for key, _ in keyed]

    def negative(self, text: str, encoder: Encoder) -> Tensors:
        return self.prompt(self._ensure_texts([text], encoder, negative=True)[0])

    def _ensure(
        self, samples: Iterable[Sample], encoder: Encoder, broken: images.BrokenCount
    ) -> Iterator[tuple[bytes, bytes]]:
        """The keys of each usable sample, once it is in the cache."""

        def prepare(sample: Sample) -> tuple[bytes, Image | images.Broken | None]:
            key = _key(content := sample.read())
            if _entry(self.latents, key).exists():
                return key, None
            image = images.try_rgb(sample.name, content, encoder.size)
            return key, image if isinstance(image, images.Broken) else images.square(image, encoder.size)

        with ThreadPoolExecutor(4) as pool:
            for batch in in_batches(samples, encoder.batch_for(8, 64)):
                usable, fresh = [], {}
                for sample, (key, image) in zip(batch, pool.map(prepare, batch), strict=True):
                    if isinstance(image, images.Broken):
                        broken.add(image)
                        continue
                    usable.append((key, sample.caption))
                    if image is not None:
                        fresh[key] = image
                if fresh:
                    latents = encoder.encode_images(images.as_bytes(fresh.values()) / 255)
                    if not latents.isfinite().all():
                        raise FloatingPointError("the VAE returned NaN: try another --dtype")
                    for key, latent in zip(fresh, latents, strict=True):
                        _store(_entry(self.latents, key), {"latent": latent})
                yield from zip(
                    [key for key, _ in usable], self._ensure_texts([c for _, c in usable], encoder), strict=True
                )

    def fill(self, data: Path, encoder: Encoder, count: int, held_out: int) -> tuple[EncodedDataset, EncodedDataset]:
        """Encodes what is not there yet. Returns the training set, and about `held_out` of the `count` samples.

        An image's hash decides its side, so that all its captions and copies fall on the same one.
        """
        quiet, broken = processes.rank() > 0, images.BrokenCount()
        if processes.count() > 1:  # each process does its share first, and then finds the rest done
            share = itertools.islice(read_samples(data), processes.rank(), None, processes.count())
            for _ in self._ensure(
                tqdm(share, "encoding a share", count // processes.count(), disable=quiet), encoder, broken
            ):
                pass
            processes.gather(None)
        sides = EncodedDataset(self), EncodedDataset(self)
        for keys in self._ensure(
            tqdm(read_samples(data), "encoding", count, disable=quiet, mininterval=1), encoder, broken
        ):
            sides[int.from_bytes(keys[0][:8]) < 2**64 * held_out / count].append(*keys)
        broken.finish(len(sides[0]) + len(sides[1]))
        return sides if len(sides[0]) else sides[::-1]
