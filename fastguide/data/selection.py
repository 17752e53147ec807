"""The images that a measurement takes from a data set, with one caption each.

A hash of an image's bytes decides whether it is taken, which caption it gets and where it stands. So nothing depends on
the order of the data, on its layout, or on the names of its files.
"""

import hashlib
import heapq
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from PIL.Image import Image
from tqdm.auto import tqdm

from fastguide.data import images
from fastguide.data.samples import Sample, Source, digest_of
from fastguide.data.sources import empty, read_samples

# A batch ends at this many pixels: 32 images of 1024x1024, or 2 from a phone. Pillow takes 4 bytes for each.
BATCH_PIXELS = 1 << 25


class Pick(NamedTuple):
    digest: bytes
    caption: str
    position: int  # in the stream of samples
    pixels: int

    def lot(self) -> bytes:
        """Of an image's captions, the one with the lowest lot is taken."""
        return hashlib.sha256(self.digest + self.caption.encode()).digest()


@dataclass(frozen=True)
class Selection:
    source: Source
    picks: list[Pick]  # by digest
    broken: images.BrokenCount

    def __len__(self) -> int:
        return len(self.picks)

    def _undecoded(self, size: int) -> Iterator[list[tuple[Pick, Sample]]]:
        wanted, pixels = {pick.position: pick for pick in self.picks}, 0
        batch: list[tuple[Pick, Sample]] = []
        for position, sample in zip(range(max(wanted, default=-1) + 1), read_samples(self.source), strict=False):
            if pick := wanted.pop(position, None):
                if batch and (len(batch) == size or pixels + pick.pixels > BATCH_PIXELS):
                    yield batch
                    batch, pixels = [], 0
                batch.append((pick, sample))
                pixels += pick.pixels
        if wanted:
            raise ValueError(f"{self.source} changed while it was being read: run again")
        if batch:
            yield batch

    def batches(self, size: int, side: int | None = None, whole: bool = True) -> Iterator[dict[Pick, Image]]:
        """The images that decode, in the data's own order, at most `size` at a time. `side` crops and resizes them.

        If this is the `whole` of what is used, the broken images are counted at the end.
        """

        def decode(pick: Pick, sample: Sample) -> Image | images.Broken:
            if digest_of(content := sample.read()) != pick.digest:
                raise ValueError(f"{self.source} changed while it was being read, at {sample.name}: run again")
            image = images.try_rgb(sample.name, content, side)
            return image if side is None or isinstance(image, images.Broken) else images.square(image, side)

        usable = 0
        with ThreadPoolExecutor(4) as pool:
            for batch in self._undecoded(size):
                decoded = {}
                for (pick, _), image in zip(batch, pool.map(decode, *zip(*batch, strict=True)), strict=True):
                    if isinstance(image, images.Broken):
                        self.broken.add(image)
                    else:
                        decoded[pick] = image
                usable += len(decoded)
                if decoded:
                    yield decoded
        if whole:
            self.broken.finish(usable)


def candidates(source: Source, broken: images.BrokenCount) -> Iterator[tuple[str, Pick]]:
    """Every sample whose image has a sound header, and that image's name."""
    name, digest, pixels = None, b"", 0
    for position, sample in enumerate(read_samples(source)):
        if sample.name != name:
            name, content = sample.name, sample.read()
            digest, header = digest_of(content), images.count_pixels(name, io.BytesIO(content))
            if isinstance(header, images.Broken):
                broken.add(header)
            pixels = header if isinstance(header, int) else 0
        if pixels:
            yield sample.name, Pick(digest, sample.caption, position, pixels)


def select(source: Source, limit: int | None = None, copies: bool = False) -> Selection:
    """Reads all of `source`, so that its faults are refused before any long work, and takes up to `limit` images.

    Files with the same bytes are one image, unless `copies`: a generator that repeats itself must be judged for that.
    """
    broken = images.BrokenCount()
    picks: dict[str | bytes, Pick] = {}
    for name, pick in tqdm(candidates(source, broken), "reading the data", unit=" samples", delay=2):
        key = name if copies else pick.digest
        if key not in picks or pick.lot() < picks[key].lot():
            picks[key] = pick
        if limit is not None and len(picks) > 2 * limit:
            picks = dict(heapq.nsmallest(limit, picks.items(), key=lambda item: item[1]))
    if not picks and not broken.names:
        raise empty(source)
    if not picks:
        broken.finish(0)
    return Selection(source, sorted(picks.values())[:limit], broken)
