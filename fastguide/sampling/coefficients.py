"""What a model predicts and how its state is scaled, as a few numbers for each step. Nothing further in asks again."""

from typing import Literal, NamedTuple

from fastguide.sampling.grid import Grid
from fastguide.step.linear import Prediction

# "velocity" points to the data, as in the paper, and "flow" to the noise, as in diffusers. The next three are
# diffusers' names on variance-exploding sigmas, and "denoised" is k-diffusion's output on sigmas of either sort.
Predicts = Literal["velocity", "flow", "epsilon", "v_prediction", "sample", "denoised"]


class Coefficients(NamedTuple):
    slope: Prediction  # from the host's state and output to the direction in which the state moves
    length: float  # of an Euler step along that slope
    velocity: Prediction  # from the same two to the paper's velocity, which a learned schedule sees
    to_flow: float  # the paper's state over the host's

    def negated(self) -> "Coefficients":
        """For outputs of the opposite sign."""
        slope, velocity = (Prediction(state, -output) for state, output in (self.slope, self.velocity))
        return self._replace(slope=slope, velocity=velocity)


def coefficients(predicts: Predicts, grid: Grid, index: int) -> Coefficients:
    s, (sigma, sigma_next) = grid.times[index], grid.sigmas[index : index + 2]
    if predicts == "denoised":
        slope = Prediction(-1 / sigma, 1 / sigma) if sigma else Prediction(0.0, 1e-30)
    else:
        slope = Prediction(0.0, 1.0 if predicts == "velocity" else -1.0)
    if not grid.exploding:
        return Coefficients(slope, grid.times[index + 1] - s, slope, 1.0)
    return Coefficients(slope, sigma - sigma_next, Prediction(1 + slope.state / s, slope.output / s), s)


def recorded_output(predicts: Predicts, grid: Grid) -> str:
    """`Course.output`: the kind of output that the slope is."""
    return "velocity" if not grid.exploding else "epsilon" if predicts == "denoised" else predicts
