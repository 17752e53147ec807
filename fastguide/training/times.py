"""The distributions p(s, t) of training steps."""

import numpy as np
from numpy.typing import NDArray

from fastguide.training.settings import OneStepSettings


def draw_times(
    count: int, settings: OneStepSettings, rng: np.random.Generator
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Pairs (s, t) in the region of eq. 22. The distributions differ only in how they draw t."""
    zeta, delta = settings.time_margin, settings.min_step
    if settings.times == "paper":
        place = rng.random(count)  # Section 3.2
    elif settings.times == "uniform":
        place = np.sqrt(rng.random(count))  # Eq. 27
    else:
        place = np.sqrt(rng.beta(settings.time_alpha, settings.time_beta, count))
    t = zeta + delta + (1 - 2 * zeta - delta) * place
    return t - rng.uniform(delta, np.minimum(t - zeta, max(settings.max_step, delta))), t
