"""How a launch walks its latents: the fewest dimensions that describe them, and the grid."""

import math
from typing import NamedTuple

# The last program of a sample sums this many partial results at most, in one load.
MAX_CHUNKS = 1024
ELEMENTS_PER_WARP = 512
# Four programs of four warps on each multiprocessor stream at an H100's copy bandwidth. Many more are slower on
# one long sample, where all of them meet at one counter.
WARPS_PER_PROCESSOR = 16


class Spec(NamedTuple):
    """All that a kernel is compiled for, besides dtypes, alignment and which pointers are given."""

    block: int
    sizes: tuple[int, ...]  # of a sample's dimensions, fastest first, without the slowest
    strides: tuple[tuple[int, ...], ...]  # for each latent, of every dimension
    scalar_strides: tuple[int, ...]  # of omega, start and end
    sigmas: bool
    rule: str
    embedding_stride: int
    embedding_dim: int  # this and the rest are an `operands.Architecture`
    sees_state: bool
    window: float
    shift: float


def coalesce(
    shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...]
) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """`Spec.sizes` and `Spec.strides` for latents of one shape, walked in the memory order of the last of them.

    Dense latents of one layout, channels-last included, give the same result at every size, and so share a kernel.
    """
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for dim in sorted((dim for dim in range(1, len(shape)) if shape[dim] > 1), key=strides[-1].__getitem__):
        step = tuple(latent[dim] for latent in strides)
        if sizes and step == tuple(sizes[-1] * previous for previous in steps[-1]):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            steps.append(step)
    return tuple(sizes[:-1]), tuple(zip(*steps, strict=True)) or ((1,),) * len(strides)


def chunk_count(batch: int, size: int, warps: int, processors: int) -> int:
    """Programs for each sample: enough to fill the device once, whatever the batch size."""
    wanted = processors * WARPS_PER_PROCESSOR // (warps * batch)
    return max(1, min(wanted, math.ceil(size / (warps * ELEMENTS_PER_WARP)), MAX_CHUNKS))
