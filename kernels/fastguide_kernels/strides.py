"""The fewest dimensions that describe how the latents of a step lie in memory."""

from collections.abc import Sequence

Strides = tuple[int, ...]


def coalesce(shape: Sequence[int], strides: Sequence[Strides | None]) -> tuple[list[int], list[Strides]]:
    """The sizes of a sample's dimensions, fastest first, and each latent's strides along them.

    `strides` are those of x, cond, uncond, the result and any others, with None for one that is absent. The walk
    follows the result's order in memory, or else cond's. So dense latents of one layout, channels-last included, become
    one dimension with a stride of 1.
    """
    lead = next(latent for latent in (*strides[3:4], *strides[1:2], *strides) if latent)
    sizes: list[int] = []
    steps: list[Strides] = []
    for dim in sorted((dim for dim in range(1, len(shape)) if shape[dim] > 1), key=lead.__getitem__):
        step = tuple((latent or lead)[dim] for latent in strides)
        if sizes and step == tuple(sizes[-1] * previous for previous in steps[-1]):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            steps.append(step)
    return sizes or [1], list(zip(*steps, strict=True)) or [(1,)] * len(strides)
