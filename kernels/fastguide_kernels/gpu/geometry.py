"""The grid of a launch, its scratch memory, and what its kernel is compiled for."""

import math
from typing import NamedTuple

from fastguide_kernels.operands import GEOMETRY_SUMS, MOMENT_SUMS, WIDTH

# The last program of a sample sums this many partial results at most, in one load.
MAX_CHUNKS = 1024
ELEMENTS_PER_WARP = 512
# Four programs of four warps on each multiprocessor stream at an H100's copy bandwidth. Many more are slower on
# one long sample, where all of them meet at one counter.
WARPS_PER_PROCESSOR = 16
HIDDEN_FLOATS = 2 * WIDTH  # the first products of the network's time and text branches


class Spec(NamedTuple):
    """All that a kernel is compiled for, besides dtypes, alignment and which pointers are given."""

    block: int
    sizes: tuple[int, ...]  # of a sample's dimensions, fastest first, without the slowest
    strides: tuple[tuple[int, ...], ...]  # for each latent, of every dimension
    scalar_strides: tuple[int, ...]  # of omega, start and end
    leans: bool  # whether a velocity has a term in x
    rule: str
    embedding_stride: int
    embedding_dim: int  # this and the rest are an `operands.Architecture`
    sees_state: bool
    window: float
    shift: float


def chunk_count(batch: int, size: int, warps: int, processors: int) -> int:
    """Programs for each sample: enough to fill the device once, whatever the batch size."""
    wanted = processors * WARPS_PER_PROCESSOR // (warps * batch)
    return max(1, min(wanted, math.ceil(size / (warps * ELEMENTS_PER_WARP)), MAX_CHUNKS))


def scratch_floats(chunks: int, learned: bool, ruled: bool) -> int:
    """A sample's scratch holds the network's hidden values, then each chunk's geometry sums, then its moments."""
    return HIDDEN_FLOATS * learned + (GEOMETRY_SUMS + MOMENT_SUMS * ruled) * chunks
