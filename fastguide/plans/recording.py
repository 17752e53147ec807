"""What calibration keeps of ordinary calls."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastguide.plans.course import Array, Course, Mask

SAME_TIME = 1e-5


@dataclass(frozen=True, eq=False)
class Recording:
    """Sums over the samples of calls with one course. Nothing in it grows with their number.

    Each array starts with F frequency bands, which add up to the whole. F is 1 unless the sampler adds noise.

    `gram` is [F, 3N, 3N]: the mean products, over elements, among every step's model input, conditional output and
    delta. `responses` is [F, N, 3, 3]: for a nudge of a step's input, the products among that nudge and the changes
    that it made in the conditional output and in delta, over the nudge's own square. So its corners count the samples.
    """

    course: Course
    samples: int
    gram: Array
    responses: Array
    elements: Array  # [F]: how many went into each band's sums
    basis: Array  # [C, C]: the principal channels that the bands are made of, with C = `course.channels`
    second_run: bool = False  # whether the nudges were a whole second run's deviations, as in format 1

    def __add__(self, other: Self) -> "Recording":
        sums = {
            name: getattr(self, name) + getattr(other, name) for name in ("samples", "gram", "responses", "elements")
        }
        return replace(self, **sums, second_run=self.second_run and other.second_run)

    @property
    def probed(self) -> int:
        """For how many samples the response to a nudge has been measured."""
        return round(self.responses[:, :, 0, 0].sum(0).max())

    @property
    def nbytes(self) -> int:
        return self.gram.nbytes + self.course.solver.nbytes

    def covers(self, course: Course) -> Mask:
        """[N]: the steps that lie between two recorded ones, which must be guided if the step is.

        A learned schedule guides each prompt and strength in another window, so its delta is taken to hold outside.
        """
        own = self.course
        order = np.argsort(own.times, kind="stable")
        times, guided = own.times[order], (own.weights[order] != 0) | bool(own.learned)
        after = np.searchsorted(times, course.times - SAME_TIME)
        before = np.searchsorted(times, course.times + SAME_TIME, "right") - 1
        inside = (before >= 0) & (after < len(times))
        return inside & ((course.weights == 0) | (guided[before] & guided[after % len(times)]))
