"""The weights of each jump, by least squares, and the error that is left at the end. No model runs here."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastguide.plans.course import Array
from fastguide.plans.recording import Forecast
from fastguide.step.linear import MAX_HISTORY

TERMS = 2 + MAX_HISTORY  # the state, the fresh output, and the earlier ones
RIDGE = 1e-7


class Jumps(NamedTuple):
    weights: Array  # [C, K, TERMS]
    error: Array  # [C]: the expected distance from the stock result, over that result's norm


def fit(forecast: Forecast, runs: NDArray[np.bool_]) -> Jumps:
    """For C choices at once. `runs` is [C, N], and says at which steps each runs the model, the first among them.

    Each jump regresses the stock state at the next such step on the plan's own state and its last outputs. So a fresh
    output also corrects the jump before it. The plan's outputs are not the stock ones, since its states are off: that
    difference is carried along, in a new direction for each jump, and ends up in the error.
    """
    choices, steps = runs.shape
    count, known = runs.sum(1).max(), forecast.states.shape[1]
    nodes = np.sort(np.where(runs, np.arange(steps), steps), axis=1)[:, :count]
    nodes = np.pad(nodes, ((0, 0), (0, 1)), constant_values=steps)
    states, outputs = (np.pad(vectors, ((0, 1), (0, count))) for vectors in (forecast.states, forecast.outputs))
    along, across = np.append(forecast.along, 0), np.append(forecast.across, 0)

    terms = np.zeros((choices, TERMS, known + count))  # the state, and then the outputs as a ring
    terms[:, 0], error = states[0], np.zeros((choices, known + count))
    weights, diagonal = np.zeros((choices, count, TERMS)), np.arange(TERMS)
    for jump in range(count):
        here, newest = nodes[:, jump], 1 + jump % (TERMS - 1)
        terms[:, newest] = outputs[here] + along[here, None] * error
        terms[:, newest, known + jump] = across[here] * np.sqrt(np.einsum("cd,cd->c", error, error))
        target = states[nodes[:, jump + 1]]

        normal = terms @ terms.transpose(0, 2, 1)
        normal[:, diagonal, diagonal] = normal[:, diagonal, diagonal] * (1 + RIDGE) + 1e-30
        move = np.linalg.solve(normal, terms @ (target - terms[:, 0])[..., None]).transpose(0, 2, 1)
        move *= (here < steps)[:, None, None]  # a choice with fewer jumps has already arrived
        terms[:, 0] += (move @ terms)[:, 0]
        error = terms[:, 0] - target
        weights[:, jump] = move[:, 0, [0, *(1 + (jump - age) % (TERMS - 1) for age in range(TERMS - 1))]]
    weights[..., 0] += 1
    return Jumps(weights, np.linalg.norm(error, axis=1) / max(np.linalg.norm(forecast.states[-1]), 1e-30))
