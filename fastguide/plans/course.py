"""What a stock call is going to do, which is all that a plan needs to know about it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
MAX_STEPS = 500


@dataclass(frozen=True, eq=False)
class Course:
    """N steps. Step k runs the model on `scales[k]` times state k, and gets the guided output g_k.

    Outputs have the sign of a velocity that points to the data. `solver` is [N + 1, N + 1]: row k gives state k as a
    combination of the first state and g_0 ... g_(N-1).
    """

    times: Array  # [N], in the paper's convention
    weights: Array  # [N]: omega. For a learned schedule it is 1 wherever that guides.
    passes: Array  # [N]: the model's passes for each sample
    scales: Array  # [N]
    solver: Array
    output: str  # what the model predicts: "velocity", or diffusers' name for something else
    learned: str = ""  # names the guidance, if it is a learned schedule or a guider, whose weights are not known

    def __post_init__(self) -> None:
        if (steps := len(self.times)) > MAX_STEPS:
            raise ValueError(f"a plan takes calls of at most {MAX_STEPS} steps, and this one has {steps}")

    def key(self) -> Hashable:
        """Equal for calls whose recordings can be added up."""
        arrays = self.times, self.weights, self.scales, self.solver
        return self.output, self.learned, *(array.astype(np.float32).tobytes() for array in arrays)


def euler_solver(lengths: Sequence[float]) -> Array:
    """`Course.solver` for Euler steps of these lengths."""
    return np.tril(np.tile([1.0, *lengths], (len(lengths) + 1, 1)))
