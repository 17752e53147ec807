"""What calibration keeps of ordinary runs, and what that predicts for a call on any grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastguide.plans.course import Array, Course

SAME_TIME = 1e-5
UNPROBED = 2.0  # `Forecast.across` of a loop that was left before its second run. Small image models have about this.


@dataclass(frozen=True, eq=False)
class Recording:
    """Sums over the samples of calls with one course. Nothing in it grows with their number.

    `gram` is [3N, 3N]: the mean products, over elements, among every step's model input, conditional output and delta.
    `responses` is [N, 3, 3]: for an error in a step's input, the products among that error and the changes that it
    made in the conditional output and in delta, over the error's own square. So its corner counts the samples.
    """

    course: Course
    samples: int
    gram: Array
    responses: Array

    def __add__(self, other: Self) -> "Recording":
        sums = self.samples + other.samples, self.gram + other.gram, self.responses + other.responses
        return Recording(self.course, *sums)

    @property
    def probed(self) -> int:
        """How many samples have been run a second time, with errors put in."""
        return round(self.responses[:, 0, 0].max())

    def covers(self, course: Course) -> NDArray[np.bool_]:
        """[N]: the steps that lie between two recorded ones, which must be guided if the step is."""
        own = self.course
        order = np.argsort(own.times, kind="stable")
        times, guided = own.times[order], own.weights[order] != 0
        after = np.searchsorted(times, course.times - SAME_TIME)
        before = np.searchsorted(times, course.times + SAME_TIME, "right") - 1
        inside = (before >= 0) & (after < len(times))
        return inside & ((course.weights == 0) | (guided[before] & guided[after % len(times)]))


class Forecast(NamedTuple):
    """A stock call as vectors whose inner products are the expected ones, and how the model answers an error.

    An error e in state k changes output k by `along[k] * e`, plus `across[k] * |e|` in a direction that is unknown.
    """

    states: Array  # [N + 1, D]
    outputs: Array  # [N, D]
    along: Array  # [N]
    across: Array  # [N]
    covered: NDArray[np.bool_]  # [N]


def _interpolation(known: Array, usable: NDArray[np.bool_], wanted: Array, points: int) -> Array:
    """[wanted, known] weights of the polynomial through the nearest `points` usable times. It never extrapolates."""
    if known.shape == wanted.shape and np.allclose(known, wanted, rtol=0, atol=SAME_TIME) and usable.all():
        return np.eye(len(known))  # which tells apart the steps that a second-order solver takes at one time
    matrix = np.zeros((len(wanted), len(known)))
    # Of two steps at one time, the later has the corrected state.
    columns = np.array([index for _, index in sorted({round(known[i], 6): i for i in np.flatnonzero(usable)}.items())])
    if not len(columns):
        return matrix
    times, points = known[columns], min(points, len(columns))
    at = wanted.clip(times[0], times[-1])
    stencil = (np.searchsorted(times, at) - points // 2).clip(0, len(times) - points)[:, None] + np.arange(points)
    nodes, same = times[stencil], np.eye(points, dtype=bool)
    factors = (at[:, None, None] - nodes[:, None, :]) / np.where(same, 1, nodes[:, :, None] - nodes[:, None, :])
    np.put_along_axis(matrix, columns[stencil], np.where(same, 1, factors).prod(2), axis=1)
    return matrix


def _gram(recording: Recording, course: Course) -> Array:
    """[N + 1, N + 1], summed over samples, of the course's first state and its guided outputs."""
    own, steps = recording.course, len(course.times)

    def mixing(points: int) -> Array:
        everywhere = _interpolation(own.times, np.ones(len(own.times), bool), course.times, points)
        delta = course.weights[:, None] * _interpolation(own.times, own.weights != 0, course.times, points)
        first = everywhere[:1] / course.scales[0]
        return np.block([[first, 0 * first, 0 * first], [0 * everywhere, everywhere, delta]])

    cubic = mixing(4)
    gram = cubic @ recording.gram @ cubic.T
    # What interpolation cannot know is independent noise: as much as a parabola differs by, and outside the recorded
    # times a whole output. Without it the fit would lean on a smoothness that the model does not have.
    doubt = cubic - mixing(3)
    unknown = np.concatenate([[False], ~recording.covers(course)])
    return gram + np.eye(steps + 1) * (((doubt @ recording.gram) * doubt).sum(1) + unknown * gram.diagonal())


def _responses(recording: Recording, course: Course) -> Array:
    """[N, 3, 3] on the course's times. A step that no error reached takes those of its neighbours."""
    own = recording.course
    return _interpolation(own.times, recording.responses[:, 0, 0] > 0, course.times, 2) @ recording.responses.reshape(
        -1, 9
    )


def forecast(recordings: Sequence[Recording], course: Course) -> Forecast:
    """From the recordings of this very course, or else from those that cover the most of it."""
    chosen = [recording for recording in recordings if recording.course.key() == course.key()]
    if not chosen:
        most = max(recording.covers(course).sum() for recording in recordings)
        chosen = [recording for recording in recordings if recording.covers(course).sum() == most]
    gram = np.sum([_gram(recording, course) for recording in chosen], 0) / sum(r.samples for r in chosen)
    values, axes = np.linalg.eigh(gram)
    vectors = axes * np.sqrt(values.clip(min=0))

    responses = np.sum([_responses(recording, course) for recording in chosen], 0).reshape(-1, 3, 3)
    guided = np.stack([0 * course.weights, 1 + 0 * course.weights, course.weights], axis=1)
    counts = responses[:, 0, 0].clip(min=1e-9)
    along = np.einsum("ki,ki->k", guided, responses[:, 0]) / counts
    across = np.sqrt((np.einsum("ki,kij,kj->k", guided, responses, guided) / counts - along**2).clip(min=0))
    across[responses[:, 0, 0] == 0] = UNPROBED
    covered = np.any([recording.covers(course) for recording in chosen], 0)
    return Forecast(course.solver @ vectors, vectors[1:], along * course.scales, across * course.scales, covered)
