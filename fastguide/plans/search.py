"""The choice of steps: a seeded local search on the error that `fit` expects."""

import itertools

import numpy as np

from fastguide.plans.course import Array, Mask
from fastguide.plans.expectation import Expectation
from fastguide.plans.fit import fit

# The search ends after this many answers have been fitted, and not after some time, so it gives one result anywhere.
WORK = 30_000
BROOD, PARENTS = 48, 3
BENDS = (0.6, 0.8, 1.0, 1.3, 1.8)


def _spread(density: Array, passes: Array, forced: Mask, budget: float) -> Mask:
    """The most steps that the budget allows, spaced by `density`, with the forced ones."""
    steps, position = len(passes), np.cumsum(density) - density
    for count in range(min(steps, int(budget / passes.min())), 0, -1):
        wanted = np.searchsorted(position, np.arange(count) * density.sum() / count)
        # Where two want the same step, they take the next ones.
        distinct = np.minimum(np.maximum.accumulate(wanted - np.arange(count)), steps - count) + np.arange(count)
        runs = forced.copy()
        runs[distinct] = True
        if passes @ runs <= budget:
            return runs
    return forced


def _starts(expected: Expectation, passes: Array, forced: Mask, budget: float) -> Mask:
    """Spacings that lean to either end or to both, alone and crowded where the model is sensitive."""
    edges = np.linspace(0, 1, len(passes) + 1)
    densities = [np.diff(1 - (1 - edges**early) ** (1 / late)) for early, late in itertools.product(BENDS, repeat=2)]
    moves = np.linalg.norm(np.diff(expected.vectors[:, ::2], axis=1), axis=2)
    sensitivity = np.linalg.norm(expected.across * moves, axis=0) + 1e-12
    densities += [density * np.sqrt(sensitivity) for density in densities[::2]]
    return np.stack([_spread(density, passes, forced, budget) for density in densities])


def _variants(parent: Mask, rng: np.random.Generator) -> Mask:
    """Each moves a run of neighbouring steps by one, or drops a step and adds some anywhere."""
    nodes, rows = np.flatnonzero(parent), np.arange(2 * BROOD)[:, None]
    first = rng.integers(1, max(len(nodes), 2), rows.shape)
    length = rng.geometric(0.35, rows.shape)
    order, relocates = np.arange(len(nodes)), rng.random(rows.shape) < 0.25
    moved = nodes + ((order >= first) & (order < first + length)) * rng.choice([-1, 1], rows.shape)
    moved = np.where(relocates, np.where(order == first, rng.integers(len(parent), size=rows.shape), nodes), moved)
    variants = np.zeros((len(rows), len(parent)), bool)
    variants[rows, moved.clip(0, len(parent) - 1)] = True
    variants[rows, rng.integers(len(parent), size=rows.shape)] |= rng.random(rows.shape) < 0.15
    return variants


def choose_steps(expected: Expectation, passes: Array, forced: Mask, budget: float) -> Mask:
    """[N]: where to run the model, for at most `budget` passes a sample. `forced` steps run whatever they cost."""
    errors: dict[bytes, float] = {}
    rng, work = np.random.default_rng(0), 0
    fresh = _starts(expected, passes, forced, budget)
    while True:
        unseen = list(dict.fromkeys(key for runs in fresh if (key := runs.tobytes()) not in errors))[:BROOD]
        if unseen:
            batch = np.stack([np.frombuffer(key, bool) for key in unseen])
            errors.update(zip(unseen, np.nan_to_num(fit(expected, batch).error, nan=np.inf), strict=True))
            work += (len(batch) * len(expected.gram) ** 0.5 + 20) * len(
                passes
            )  # a batch has a fixed cost of about twenty choices
        parents = [np.frombuffer(key, bool) for key in sorted(errors, key=errors.__getitem__)[:PARENTS]]
        if work > WORK or not unseen:
            return parents[0]
        fresh = np.concatenate([_variants(parent, rng) for parent in (parents[0], *parents)])
        fresh = rng.permutation(fresh[(fresh @ passes <= budget) & fresh[:, forced].all(1)])
