"""What recordings lead a plan to expect of a call on any grid: the inner products of its states and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastguide.plans import bands, priors
from fastguide.plans.course import Array, Course, Mask
from fastguide.plans.recording import SAME_TIME, Recording

UNPROBED = 2.0  # `Expectation.across` where it was not measured. Small image models have about this.
WALK = 0.3  # the step of that walk, as a share of an output
LEAST_IN_A_BAND = 24  # elements. Neighbouring bands are pooled until they have so many.
# The part of the response across an error that is taken to lie along it. A model goes on amplifying the directions
# that it has amplified, which probes that are independent from step to step would not show, and a second run does.
PERSISTENT = 0.3
# The share of an error in the denoised picture that stays, for each renewal of the state's noise. On the small
# backbones it grows only as the fourth root of the noise that is added, from half an ancestral sampler's to LCM's.
LASTING = 0.25


@dataclass(frozen=True, eq=False)
class Expectation:
    """A stock call of N steps, in P pools of frequency bands.

    `gram` is [P, 2N + 1, 2N + 1], among state 0, output 0, state 1, and so on to the result. An error e in state k
    changes output k by `along[:, k] * e`, plus `across[:, k] * |e|` in a direction that is unknown.
    """

    gram: Array
    solver: Array  # [N + 1, N]: how each output moves each state
    along: Array
    across: Array
    lasting: Array  # [P, N]: the part of a state's squared error that new noise wipes from it, but not from the picture
    covered: Mask  # [N]: the steps that were recorded, or lie between two that were
    noisy: bool
    pool_of: NDArray[np.intp]  # for each band
    measured: Array  # the whole call's `gram` over all pools, before any prior

    @cached_property
    def vectors(self) -> Array:
        """[P, 2N + 1, 2N + 1], with the inner products `gram`. Axis j is what is first seen in row j."""
        size = np.sqrt(np.einsum("pii->pi", self.gram).clip(min=1e-24))[..., None]
        values, axes = np.linalg.eigh(self.gram / size / size.swapaxes(1, 2))
        roots = size * axes * np.sqrt(values.clip(min=0))[:, None]
        return np.asarray(np.linalg.qr(roots.swapaxes(1, 2), mode="r")).swapaxes(1, 2)

    def plus(self, covariance: Array) -> "Expectation":
        """With something unknown added to the outputs, which has this [P, N, N] covariance and moves the states."""
        steps = len(self.covered)
        effect = np.zeros((2 * steps + 1, steps))
        effect[::2], effect[1::2] = self.solver, np.eye(steps)
        return replace(self, gram=self.gram + effect @ covariance @ effect.T)

    def doubted(self, bend: float) -> "Expectation":
        """For a call unlike the recorded ones, whose outputs' second differences also hold noise of this size."""
        ramps = priors.ramps(len(self.covered))
        shares = np.einsum("pii->p", np.diff(np.diff(self.gram[:, 1::2, 1::2], axis=1), axis=2)) + 1e-30
        return self.plus((bend**2 * shares / shares.sum())[:, None, None] * (ramps @ ramps.T))

    def since(self, first: int) -> "Expectation":
        """The rest of the call, from its step `first`."""
        by_step = {name: getattr(self, name)[..., first:] for name in ("along", "across", "lasting", "covered")}
        return replace(self, gram=self.gram[:, 2 * first :, 2 * first :], solver=self.solver[first:, first:], **by_step)


def _interpolation(known: Array, usable: Mask, wanted: Array, points: int) -> Array:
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


def _rows(recording: Recording, course: Course, points: int) -> tuple[Array, Array]:
    """[N, 3n] each: the course's states and guided outputs, in terms of what was recorded."""
    own = recording.course
    anywhere = _interpolation(own.times, np.ones(len(own.times), bool), course.times, points)
    delta = course.weights[:, None] * _interpolation(own.times, own.weights != 0, course.times, points)
    if own.key == course.key:
        delta = np.diag(course.weights)
    states = np.hstack([anywhere / course.scales[:, None], 0 * anywhere, 0 * anywhere])
    return states, np.hstack([0 * anywhere, anywhere, delta])


def _interleaved(states: Array, outputs: Array, solver: Array) -> Array:
    """The rows of `Expectation.gram`, where the result is one more linear step."""
    carried = solver[-1, 0] / solver[-2, 0] if solver[-2, 0] else 0.0
    rows = np.empty((2 * len(states) + 1, states.shape[1]))
    rows[:-1:2], rows[1::2] = states, outputs
    rows[-1] = carried * states[-1] + (solver[-1, 1:] - carried * solver[-2, 1:]) @ outputs
    return rows


def _smooth(recording: Recording, course: Course) -> tuple[Array, Array]:
    """The gram of a deterministic call by cubic interpolation, and the [F, N] variance of what that cannot know.

    That is as much as a parabola differs by. Without it the fit would lean on a smoothness that the model lacks.
    """
    states, outputs = _rows(recording, course, 4)
    if recording.course.key != course.key:
        states = course.solver[:-1] @ np.vstack([states[:1], outputs])
    rows, doubt = _interleaved(states, outputs, course.solver), outputs - _rows(recording, course, 3)[1]
    return rows @ recording.gram @ rows.T, ((doubt @ recording.gram) * doubt).sum(-1)


def _rough(recording: Recording, course: Course) -> tuple[Array, Array]:
    """The same under a sampler that adds noise. Between recorded steps, input and picture are a Brownian bridge."""
    own, steps = recording.course, len(course.times)
    (a, b), (own_a, own_b), count = course.denoising, own.denoising, len(own.times)
    inputs = np.eye(count, 3 * count)
    weights = _interpolation(course.times, np.ones(steps, bool), own.times, 2) @ course.weights
    delta = weights[:, None] * _interpolation(own.times, own.weights != 0, own.times, 2)
    pictures = own_a[:, None] * inputs + own_b[:, None] * np.hstack([0 * delta, np.eye(count), delta])

    between = _interpolation(own.times, np.ones(count, bool), course.times, 2)
    left, right = (between > 0).argmax(1), count - 1 - (between[:, ::-1] > 0).argmax(1)
    place = np.where(left == right, 0, between[np.arange(steps), right])
    bridge = (left[:, None] == left) * np.minimum.outer(place, place) * (1 - np.maximum.outer(place, place))
    known = np.vstack([between @ inputs, between @ pictures])
    moves = np.vstack([inputs[right] - inputs[left], pictures[right] - pictures[left]])
    gram = known @ recording.gram @ known.T + moves @ recording.gram @ moves.T * np.tile(bridge, (2, 2))

    states = np.eye(steps, 2 * steps) / course.scales[:, None]
    rows = _interleaved(states, np.hstack([np.diag(-a / b), np.diag(1 / b)]), course.solver)
    return rows @ gram @ rows.T, np.zeros((len(gram), steps))


def _pools(elements: Array) -> NDArray[np.intp]:
    """For each band, its pool. Rings are pooled outward within their group of channels."""
    pool_of, pools = np.zeros(len(elements), np.intp), 0
    for first in range(0, len(elements), bands.RINGS):
        rings, held = elements[first : first + bands.RINGS], 0.0
        for ring, count in enumerate(rings):
            if rings[ring:].any() and (not ring or (held >= LEAST_IN_A_BAND and rings[ring:].sum() >= LEAST_IN_A_BAND)):
                pools, held = pools + 1, 0.0
            pool_of[first + ring], held = max(pools - 1, 0), held + count
    return pool_of


def _as_pictures(course: Course) -> Array:
    """[N, 3, 3]: from a nudge and the outputs' changes to those of the denoised picture, damped early on.

    Under a sampler that adds noise it is these that vary slowly from step to step.
    """
    a, b = course.denoising
    units = np.tile(np.eye(3), (len(a), 1, 1))
    if course.churn:
        units[:, 1, 0], units[:, 1, 1], units[:, 2, 2] = np.array([a, b, b]) / a.clip(min=1)
    return units


def _responses(recordings: Sequence[Recording], course: Course, pooling: Array) -> list[Array]:
    """`along`, `across` and `lasting`. A step that was not probed takes those of its neighbours."""
    products = np.zeros((len(pooling), len(course.times), 3, 3))
    for recording in recordings:
        probed = recording.responses[:, :, 0, 0].sum(0) > 0
        weights = _interpolation(recording.course.times, probed, course.times, 2)
        units = _as_pictures(recording.course)
        products += np.einsum(
            "pf,kn,fnij->pkij", pooling, weights, units @ recording.responses @ units.mT, optimize=True
        )
    if course.churn:
        products = priors.blurred(products, sum(recording.probed for recording in recordings))
    guided = np.stack([0 * course.weights, 1 + 0 * course.weights, course.weights], axis=1)
    guided = np.einsum("ki,kij->kj", guided, np.linalg.inv(_as_pictures(course)))
    squares = products[..., 0, 0].clip(min=1e-12)
    along = np.einsum("ki,pki->pk", guided, products[:, :, 0]) / squares
    across = np.sqrt((np.einsum("ki,pkij,kj->pk", guided, products, guided) / squares - along**2).clip(min=0))

    (data, noise), (a, b), unknown = course.levels, course.denoising, products[..., 0, 0] == 0
    gaussian = (data / (data**2 + noise**2) - a) / b  # the response of a model of white Gaussian data
    along, across = np.where(unknown, gaussian, along), np.where(unknown, UNPROBED, across)
    lasting = LASTING * course.churn**0.25 * course.renewable * ((a + b * along) ** 2 + (b * across) ** 2)
    persistent = PERSISTENT * (not all(recording.second_run for recording in recordings))
    return [(along + persistent * across) * course.scales, across * course.scales, lasting * course.scales**2]


def expect(recordings: Sequence[Recording], course: Course) -> Expectation:
    """From recordings that have the course's kind of output and of noise, and the same bands."""
    pool_of = _pools(elements := np.sum([recording.elements for recording in recordings], 0))
    pooling, steps = np.eye(pool_of.max() + 1)[pool_of].T, len(course.times)
    parts = [(_rough if course.churn and r.course.key != course.key else _smooth)(r, course) for r in recordings]
    samples = sum(recording.samples for recording in recordings)
    gram, doubt = (np.tensordot(pooling, np.sum(part, 0), 1) / samples for part in zip(*parts, strict=True))
    measured = gram.sum(0)
    if course.churn:
        gram = priors.steadied(gram, course, pooling @ elements)
    covered = np.any([recording.covers(course) for recording in recordings], 0)
    along, across, lasting = _responses(recordings, course, pooling)
    expected = Expectation(
        gram, course.solver[:, 1:], along, across, lasting, covered, course.churn > 0, pool_of, measured
    )

    # Each output also holds its rounding, which guidance amplifies. Outside the recording, outputs are a random walk.
    squares, earlier = np.einsum("pii->pi", gram)[:, 1::2], np.minimum.outer(*[np.arange(steps)] * 2)
    white = doubt + squares * course.rounding**2 * ((1 + course.weights) ** 2 + course.weights**2)
    expected = expected.plus(white[..., None] * np.eye(steps) + np.cumsum(squares * WALK**2 * ~covered, 1)[:, earlier])
    if course.churn or steps < 4 or not (np.diff(course.times) > 0).all() or all(r.second_run for r in recordings):
        return expected
    return expected.plus(priors.other_turns(gram[:, 1::2, 1::2], samples))
