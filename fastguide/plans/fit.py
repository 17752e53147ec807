"""The answer that the sampler gets at each step, by least squares, and the error that is left. No model runs here."""

from typing import NamedTuple

import numpy as np

from fastguide.plans.course import Array, Mask
from fastguide.plans.expectation import Expectation
from fastguide.step.linear import MAX_HISTORY

RIDGE = 1e-7


class Terms(NamedTuple):
    """What an answer combines besides the state, in this order and each with the newest first."""

    outputs: int  # of the latest steps that ran the model, this one included
    states: int = 0  # of those steps
    previous: int = 0  # 2 for the state and the answer of the step before, from which its noise follows


DETERMINISTIC, NOISY = Terms(1 + MAX_HISTORY), Terms(2, 2, 2)


class Fit(NamedTuple):
    """For C choices of steps. Sizes are root mean squares over the elements of a latent."""

    weights: Array  # [C, P, N, 1 + terms]
    error: Array  # [C]: of the result
    # The rest is filled only for a fit that is `checked`.
    forecasts: Array  # like `weights`: of the fresh output, from the terms as they were before it
    misses: Array  # [C, N]: what those forecasts are expected to miss
    drifts: Array  # [C, N]: the error of each step's state
    variances: Array  # [C, N + 1]: the parts of the squared error that arise in the gap before a step, or the end


def _regress(terms: Array, target: Array) -> Array:
    """[..., 1, T] weights of the [..., T, D] terms."""
    normal = terms @ terms.swapaxes(-1, -2)
    diagonal = np.einsum("...ii->...i", normal)
    diagonal += RIDGE * diagonal + 1e-30
    return np.asarray(np.linalg.solve(normal, terms @ target[..., None])).swapaxes(-1, -2)


def fit(expected: Expectation, runs: Mask, checked: bool = False) -> Fit:
    """`runs` is [C, N], and says at which steps each choice runs the model, the first among them.

    At every step the answer is the one that best leads the sampler to the next stock state, so a fresh output also
    corrects the forecasts before it. The plan's outputs are not the stock ones, since its states are off. That
    difference is carried along, in a new direction for each, and ends up in the error.
    """
    (choices, steps), layout = runs.shape, NOISY if expected.noisy else DETERMINISTIC
    known, count = 2 * steps + 1, int(runs.sum(1).max())
    vectors = np.pad(expected.vectors, ((0, 0), (0, 0), (0, count)))
    pools, size = len(vectors), known + count
    terms = np.zeros((choices, pools, 1 + sum(layout), size))
    outputs, states, previous = np.split(terms[:, :, 1:], np.cumsum(layout[:2]), axis=2)
    deviations = np.zeros((steps, choices, pools, size))  # of each answer from the stock output
    weights = np.zeros((choices, pools, steps, terms.shape[2]))
    forecasts, (misses, drifts) = np.zeros_like(weights), np.zeros((2, choices, steps))
    lasting = np.zeros((choices, size))  # it makes the estimate right, but leads a search to worse steps
    error, ordinal = np.zeros((choices, pools, size)), runs.cumsum(1) - 1

    for k in range(steps):
        terms[:, :, 0], stock, ran = vectors[:, 2 * k] + error, vectors[:, 2 * k + 1], np.flatnonzero(runs[:, k])
        fresh = stock + expected.along[:, k, None] * error[ran]
        fresh[np.arange(len(ran)), :, known + ordinal[ran, k]] = expected.across[:, k] * np.linalg.norm(
            error[ran], axis=-1
        )
        if checked and len(ran):
            earlier = terms[ran]
            earlier[:, :, 1 + MAX_HISTORY :] *= expected.noisy  # a kernel reads no more
            forecasts[ran, :, k] = (mix := _regress(earlier, fresh))[:, :, 0]
            misses[ran, k] = np.linalg.norm(fresh - (mix @ earlier)[:, :, 0], axis=(1, 2))
        for held, newest in ((outputs, fresh), (states, terms[ran, :, 0])):
            held[ran] = np.concatenate([newest[:, :, None], held[ran]], axis=2)[:, :, :-1]

        if checked:
            lasting += np.einsum("p,cpd->cd", expected.lasting[:, k], error**2)
            drifts[:, k] = np.linalg.norm(error, axis=(1, 2))

        gain = expected.solver[k + 1, k]
        pending = np.tensordot(expected.solver[k + 1, :k], deviations[:k], 1)
        wanted = stock - pending * gain / (gain**2 + (1e-3 * np.abs(expected.solver[k + 1]).max()) ** 2 + 1e-30)
        mix = _regress(terms, wanted - terms[:, :, 1])  # as a change to the newest output, toward which the ridge pulls
        mix[..., 1] += 1
        weights[:, :, k], answer = mix[:, :, 0], (mix @ terms)[:, :, 0]
        deviations[k] = answer - stock
        error = pending + gain * deviations[k]
        if layout.previous:
            previous[:] = np.stack([terms[:, :, 0], answer], axis=2)

    squares, variances = lasting + (error**2).sum(1), np.zeros((choices, steps + 1))
    for choice in range(choices if checked else 0):
        nodes = np.append(np.flatnonzero(runs[choice]), steps)
        gaps = np.concatenate(
            [np.searchsorted(nodes, np.arange(known) // 2), np.arange(count).clip(max=len(nodes) - 1)]
        )
        variances[choice] = np.bincount(nodes[gaps], squares[choice], steps + 1)
    return Fit(weights, np.sqrt(squares.sum(1)), forecasts, misses, drifts, variances)
