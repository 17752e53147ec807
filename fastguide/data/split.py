"""The samples that a training run takes from a data set, and those that it holds out.

Hashes of their content decide both, so nothing depends on the order of the data, its layout or the names of its files.
"""

import hashlib
import itertools
from typing import NamedTuple

from tqdm.auto import tqdm

from fastguide.data.images import BrokenCount
from fastguide.data.samples import Source
from fastguide.data.selection import Pick, candidates
from fastguide.data.sources import empty

HELD_OUT_SHARE = 5  # at most one image in this many


class Split(NamedTuple):
    training: list[Pick]
    held_out: list[Pick]
    total: int  # samples in the data set
    broken: BrokenCount


def digest(*sides: list[Pick]) -> str:
    lots = b"/".join(b"".join(pick.lot() for pick in side) for side in sides)
    return hashlib.sha256(lots).hexdigest()[:24]


def split(source: Source, wanted: int, held_out: int) -> Split:
    """Reads all of `source`, and keeps up to `wanted` samples for training and `held_out` images with a caption each.

    No other caption or copy of a held-out image is trained on. Memory follows the run, and not the data set.
    """
    broken, total = BrokenCount(), 0
    drawn: list[Pick] = []
    images: list[Pick] = []
    stream = tqdm((pick for _, pick in candidates(source, broken)), "reading the data", unit=" samples", delay=2)
    for picks in itertools.batched(stream, max(wanted + held_out, 4096)):
        total += len(picks)
        drawn = sorted([*drawn, *picks], key=Pick.lot)[: wanted + held_out]
        with_lowest_lot = {pick.digest: pick for pick in sorted([*images, *picks], key=Pick.lot, reverse=True)}
        images = sorted(with_lowest_lot.values())[: HELD_OUT_SHARE * held_out]
    if not total:
        if broken.names:
            broken.finish(0)
        raise empty(source)
    held = images[: len(images) // HELD_OUT_SHARE]
    unseen = {pick.digest for pick in held}
    return Split([pick for pick in drawn if pick.digest not in unseen][:wanted], held, total, broken)
