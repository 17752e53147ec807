"""What one picture cannot show of the others: they do what it did, but at somewhat other times."""

import numpy as np

from fastguide.plans.course import Array, Course

MOVE = 1 / 7  # how far either way, as a share of the run
OTHER_TURNS = 0.5  # the share of a picture's own turns that others are taken to add, over the number of pictures
BORROWED = 50  # elements' worth of the whole latent's correlations, that each band's are mixed with
STEADY = 500  # and the same for its correlations at neighbouring steps
BLUR = 0.15  # how far the responses of one picture are spread, as a share of the run


def _moved(count: int) -> Array:
    """[shifts, count]: indices, moved by each distance up to `MOVE`."""
    reach = max(round(MOVE * count), 1)
    return (np.arange(count) + np.arange(-reach, reach + 1)[:, None]).clip(0, count - 1)


def ramps(steps: int) -> Array:
    """From second differences to the values that have them."""
    return (np.arange(steps)[:, None] - np.arange(steps) + 1.0).clip(min=0)


def other_turns(outputs: Array, samples: int) -> Array:
    """For a deterministic sampler: the covariance of outputs with this gram's second differences, moved in time.

    A jump, as where guidance sets in, comes at the same time in every picture, and so is left out.
    """
    turns = np.diff(np.diff(outputs, 2, axis=1), 2, axis=2)
    places, sizes = _moved(turns.shape[1]), np.sqrt(np.einsum("pii->i", turns).clip(min=1e-30))
    damping = (3 * np.median(sizes[places], axis=0) / sizes).clip(max=1)
    turns, summing = turns * damping * damping[:, None], ramps(outputs.shape[1])[:, 2:]
    return OTHER_TURNS / samples * summing @ np.mean([turns[:, at][:, :, at] for at in places], 0) @ summing.T


def steadied(gram: Array, course: Course, elements: Array) -> Array:
    """For a sampler that adds noise: `Expectation.gram`, with less of the chance that a few `elements` bring.

    Each step's noise and its change to the denoised picture are nearly independent of the other steps'. So it is their
    correlations that are averaged, over neighbouring steps and with those of all bands. That gives better fits, but
    overstates the late pictures' size, since it forgets that they cancel the model's error in the early ones.
    """
    steps, (a, b), solver = len(course.times), course.pictures.T, course.solver
    if steps < 3:
        return gram
    change = np.eye(2 * steps + 1)
    states, outputs = change[::2].copy(), change[1::2].copy()
    pictures = a[:, None] * states[:-1] + b[:, None] * outputs
    kept = np.divide(solver[1:, :1], solver[:-1, :1], out=np.zeros((steps, 1)), where=solver[:-1, :1] != 0)
    change[1::2] = np.diff(pictures, axis=0, prepend=0)
    change[2::2] = states[1:] - kept * states[:-1] - (solver[1:, 1:] - kept * solver[:-1, 1:]) @ outputs

    products = change @ gram @ change.T
    least = 1e-12 * products.max() + 1e-30  # a step that adds no noise has only rounding, which may be negative
    sizes, places = np.sqrt(np.einsum("pii->i", products).clip(min=least)), 1 + _moved(steps - 1)
    products = products / sizes / sizes[:, None]
    orders = [np.concatenate([[0, 1], np.stack([2 * at, 2 * at + 1], 1).ravel(), [2 * steps]]) for at in places]
    steady = (STEADY / (STEADY + elements))[:, None, None]
    products += steady * (np.mean([products[:, order][:, :, order] for order in orders], 0) - products)
    shares, borrowed = np.sqrt(np.einsum("pii->pi", products).clip(min=0)), BORROWED / (BORROWED + elements)
    products += borrowed[:, None, None] * (products.sum(0) * shares[..., None] * shares[:, None] - products)
    fresh = STEADY / (STEADY + elements.min())
    sizes[3::2] = np.sqrt(fresh * np.mean(sizes[2 * places + 1] ** 2, 0) + (1 - fresh) * sizes[3::2] ** 2)
    back = np.linalg.inv(change) * sizes
    return back @ products @ back.T


def blurred(responses: Array, samples: int) -> Array:
    """[P, N, ...] responses, averaged over neighbouring steps as far as so few samples call for."""
    steps = responses.shape[1]
    weights = np.exp(
        -0.5 * ((np.arange(steps)[:, None] - np.arange(steps)) / (BLUR * steps / max(samples, 1) + 1e-9)) ** 2
    )
    return np.einsum("kn,pn...->pk...", weights / weights.sum(1, keepdims=True), responses)
