"""Tells when the inputs of a model change in mid-run, without reading a tensor: another prompt, model or scale."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor


def _mark(value: Any) -> tuple[Any, int]:
    return value, value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _same(a: tuple[Any, int], b: tuple[Any, int]) -> bool:
    return a[1] == b[1] and (
        a[0] is b[0] or (isinstance(a[0], int | float | str) and type(a[0]) is type(b[0]) and a[0] == b[0])
    )


class Steadiness:
    """An input that is the same in the first two steps is steady. The others, such as the latents, change anyway."""

    def __init__(self) -> None:
        self.steady: dict[Hashable, dict[int, tuple[Any, int]]] = {}
        self.counts: dict[Hashable, tuple[int, int]] = {}  # of the steps seen, and of the inputs in the latest

    def breaks(self, call: Hashable, inputs: Sequence[Any]) -> bool:
        """Whether a steady input differs from that of the same `call` in the step before."""
        marks = dict(enumerate(map(_mark, inputs)))
        (steps, count), steady = self.counts.get(call, (0, -1)), self.steady.get(call, marks)
        if count != len(inputs):
            self.steady[call], self.counts[call] = marks, (1, len(inputs))
            return steps > 0
        same = [place for place, mark in steady.items() if _same(mark, marks[place])]
        self.steady[call], self.counts[call] = (
            {p: marks[p] for p in (same if steps == 1 else steady)},
            (steps + 1, count),
        )
        return steps > 1 and len(same) < len(steady)
