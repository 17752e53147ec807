"""The step that belongs to each call of the model, in one run of a sampler in k-diffusion's style."""

import math
from dataclasses import replace

from torch import Tensor

from fastguide.hosts.sampler_calls import SAME_SIGMA, Calls, first_of
from fastguide.plans.course import Unplannable
from fastguide.sampling.grid import Grid, grid_from_sigmas
from fastguide.sampling.guidance import Guidance
from fastguide.sampling.report import Report
from fastguide.sampling.step import Step, make_steps
from fastguide.sampling.trajectory import Trajectory


class SamplerSteps:
    """A call's step follows from its sigma, with a plan as without one. It guides all samples or none."""

    def __init__(
        self, guidance: Guidance, grid: Grid, log: dict[int, Tensor] | None = None, start: float | None = None
    ) -> None:
        """`log` and `start` are as in `make_steps`."""
        self.guidance, self.grid, self.log = guidance, grid, log
        self.start = min(grid.times) if start is None else start
        self.listed = make_steps(guidance, grid, "denoised", log, self.start)
        self.trajectory: Trajectory | None = None  # while the sampler makes the calls that were expected
        self.index = -1  # of the latest call

    def _at(self, index: int, sigma: float) -> Step:
        """`sigma` may lie between the grid's points."""
        step = next((step for step in self.listed if math.isclose(step.sigma, sigma, rel_tol=SAME_SIGMA)), None)
        if step is None:
            following = max((other for other in self.grid.sigmas if other < sigma), default=0.0)
            span = grid_from_sigmas([sigma, following], self.grid.exploding)
            (step,) = make_steps(self.guidance, span, "denoised", self.log, self.start)
        return replace(step, index=index, rows=None)

    def expect(self, calls: Calls, report: Report) -> Trajectory:
        """The trajectory of these `calls`, for the host to begin."""
        self.trajectory = Trajectory(self.guidance, calls.grid, "denoised", report)
        self.trajectory.steps = [self._at(*call) for call in enumerate(calls.grid.sigmas[:-1])]
        return self.trajectory

    def take(self, sigma: Tensor) -> Step:
        """The step of the next call. After an unexpected call there is no `trajectory`. This waits for the device."""
        self.index, level = self.index + 1, first_of(sigma)
        if self.trajectory is not None:
            expected = self.trajectory.steps[self.index : self.index + 1]
            if expected and math.isclose(expected[0].sigma, level, rel_tol=100 * SAME_SIGMA):  # on another device
                return expected[0]
            self.trajectory.abandon(Unplannable("its sampler chooses its steps by the latents, or at random"))
            self.trajectory = None
        return self._at(self.index, level)
