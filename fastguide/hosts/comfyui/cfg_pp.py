"""The CFG++ samplers, which also move along the unconditional output, as ordinary samplers with more guidance.

Such a sampler is linear in each call's `denoised` and in its gap, `uncond - denoised`. So there are `leans` with which
it takes the same steps when call k answers `denoised + sum(leans[k, j] * gap[j])` for both. A plan forecasts that.
"""

import numpy as np
from torch import Tensor

from fastguide.plans.course import Array, Unplannable

SLIGHT = 1e-4  # of a lean, beside the largest of its call


def leans_of(both: Array, denoised_alone: Array) -> Array:
    """[N, N], from the weights of each output in each later state, with `uncond` the same as `denoised` and zero."""
    if not np.diag(both).all():
        raise Unplannable("its sampler reads the unconditional output at a call that does not move it")
    leans = np.eye(len(both)) - np.linalg.solve(both, denoised_alone)
    return leans * (np.abs(leans) > SLIGHT * np.abs(leans).max(1, keepdims=True).clip(min=1))


class Gaps:
    """Those of one run's earlier calls, as far as later ones lean on them."""

    def __init__(self, leans: Array) -> None:
        self.leans = leans
        self.seen: dict[int, Tensor] = {}

    def _shares(self, index: int) -> Array:
        """Of the gaps that were seen, in that of a call. If it was skipped, a parabola through three gives it."""
        known = np.array([*self.seen])
        after = int(np.searchsorted(known, index))
        near, shares = slice(max(after - 2, 0), after + 1), np.zeros(len(known))
        shares[near] = np.linalg.inv(np.vander(known[near] - index))[-1]
        return shares

    def bend(self, index: int, gap: Tensor) -> Tensor | None:
        """Takes the gap of a call that ran. Gives what its answer needs beyond `leans[index].sum() * gap`, if any."""
        if not np.tril(self.leans, -1).any():
            return None
        self.seen[index], row = gap, self.leans[index]
        leaned_on = np.flatnonzero(row).tolist()
        weights = sum((row[earlier] * self._shares(earlier) for earlier in leaned_on), np.zeros(len(self.seen)))
        bend = -float(row.sum()) * gap
        for weight, seen in zip(weights.tolist(), self.seen.values(), strict=True):
            bend.add_(seen, alpha=weight)
        first_needed = min(np.flatnonzero(self.leans[index + 1 :].any(0)), default=index)
        for stale in [earlier for earlier in self.seen if earlier < first_needed][:-2]:
            del self.seen[stale]
        return bend
