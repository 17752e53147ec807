"""What a stock call is going to do, which is all that a plan needs to know about it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
MAX_STEPS = 500


class Unplannable(Exception):
    """Why a call can be neither recorded nor planned. It then runs as stock."""


def levels(output: str, times: Array) -> tuple[Array, Array]:
    """How much of the data, and how much of the noise, the input of a model with this output holds at these times."""
    norm = 1 if output == "velocity" else np.hypot(times, 1 - times)
    return times / norm, (1 - times) / norm


def denoising(output: str, times: Array) -> tuple[Array, Array]:
    """The weights of that input and of the output g in the denoised picture."""
    data, noise = (level.clip(min=1e-6) for level in levels(output, times))
    one = np.ones_like(data)
    kinds = {"velocity": (one, noise), "v_prediction": (data, noise), "sample": (0 * one, -one)}
    return kinds.get(output, (1 / data, noise / data))


@dataclass(frozen=True, eq=False)
class Course:
    """N calls of the model, here called steps. Step k runs it on `scales[k]` times state k, for the guided output g_k.

    Outputs have the sign of a velocity that points to the data. `solver` is [N + 1, N + 1], and is the sampler's
    linear part: row k gives state k as a combination of the first state and g_0 ... g_(N-1).
    """

    times: Array  # [N], in the paper's convention
    weights: Array  # [N]: omega. For a learned schedule it is 1 wherever that guides.
    passes: Array  # [N]: the model's passes for each sample
    scales: Array  # [N]
    solver: Array
    output: str  # what the model predicts: "velocity", or diffusers' name for something else
    learned: str = ""  # names the guidance, if it is a learned schedule or a guider, whose weights are not known
    churn: float = 0.0  # the noise that the sampler adds, where an ancestral sampler adds 1
    channels: int = 0  # of the latents, if there is churn
    rounding: float = 0.0  # of the model's outputs, relative to their size

    def __post_init__(self) -> None:
        if (steps := len(self.times)) > MAX_STEPS:
            raise Unplannable(f"a plan takes calls of at most {MAX_STEPS} steps, and this one has {steps}")

    @cached_property
    def key(self) -> Hashable:
        """Equal for calls whose recordings can be added up."""
        arrays = (np.round(a, 5).astype(np.float32) + 0 for a in (self.times, self.weights, self.scales, self.solver))
        return self.output, self.learned, round(self.churn, 2), self.channels, *(a.tobytes() for a in arrays)

    @property
    def levels(self) -> tuple[Array, Array]:
        return levels(self.output, self.times)

    @property
    def denoising(self) -> tuple[Array, Array]:
        return denoising(self.output, self.times)

    @property
    def pictures(self) -> Array:
        """[N, 2]: the weights of each step's state and output in its denoised picture."""
        a, b = self.denoising
        return np.stack([a * self.scales, b], 1)

    @property
    def renewable(self) -> Array:
        """[N]: the share of the state's noise that an ancestral sampler replaces in each step."""
        data, noise = self.levels
        kept = noise[1:] * data[:-1] / (noise[:-1] * data[1:]).clip(min=1e-12)
        return np.append(1 - kept**2, 0).clip(min=0)

    def with_noise(self, noise: Array, channels: int) -> "Course":
        """For a sampler that adds noise with these [N] standard deviations to latents with so many channels."""
        added = (noise[:-1] * self.scales[1:] / self.levels[1][1:].clip(min=1e-6)) ** 2
        churn = float(added.sum() / max(self.renewable.sum(), 1e-6))
        return replace(self, churn=max(churn, 0.01), channels=channels) if churn > 1e-6 else self

    def until(self, steps: int) -> "Course":
        """For a call that ends early."""
        first = {name: getattr(self, name)[:steps] for name in ("times", "weights", "passes", "scales")}
        return replace(self, **first, solver=self.solver[: steps + 1, : steps + 1])


def euler_solver(lengths: Sequence[float]) -> Array:
    """`Course.solver` for Euler steps of these lengths."""
    return np.tril(np.tile([1.0, *lengths], (len(lengths) + 1, 1)))
