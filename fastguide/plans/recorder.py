"""Recording one ordinary call, and then a second run of it with small errors put in, to see what they grow to."""

import numpy as np
import torch
from torch import Tensor

from fastguide.plans.course import Course
from fastguide.plans.recording import Recording
from fastguide.step.linear import Prediction

# Elements that are kept of each latent, over the whole batch. Inner products need no more, at any resolution.
SKETCH = 1 << 16
LEAST_FOR_A_SAMPLE = 256
# The errors, as a share of the state's size: the first, which must stand well above bf16's rounding, and all the rest.
FIRST_ERROR, LATER_ERRORS = 0.02, 0.1
BLOCK = 1 << 13


def _rms(latent: Tensor) -> Tensor:
    return latent.reshape(len(latent), -1).square().mean(1).sqrt().view(-1, *[1] * (latent.ndim - 1))


class Recorder:
    """It waits for the device only in `finish`, which ends each of the two runs."""

    def __init__(self, course: Course) -> None:
        self.course = course
        self.seen: dict[int, Tensor] = {}  # in this run, [3, B, K] for each step: the input, cond and delta
        self.stock: Tensor | None = None  # [3, N, B, K], once the ordinary run is over
        self.columns: Tensor | None = None
        self.previous: Tensor | None = None

    def _sketch(self, latent: Tensor) -> Tensor:
        rows = latent.reshape(len(latent), -1)
        if self.columns is None:
            count, size = max(SKETCH // len(rows), LEAST_FOR_A_SAMPLE), rows.shape[1]
            chosen = np.random.default_rng(0).choice(size, min(count, size), replace=False)
            self.columns = torch.from_numpy(np.sort(chosen)).to(rows.device, non_blocking=rows.is_cuda)
        return rows.index_select(1, self.columns).float()

    @torch.no_grad()
    def observe(self, index: int, x: Tensor, cond: Tensor, guided: Tensor, form: Prediction, x_next: Tensor) -> Tensor:
        """Returns `x_next`. In the second run it has an error like a jump's, which lies along the output's change."""
        state, base, whole = map(self._sketch, (x, cond, guided))
        weight = float(self.course.weights[index])
        delta = (whole - base) * (form.output / weight if weight else 0)  # which so includes what a rule does
        scaled = state * float(self.course.scales[index])
        self.seen[index] = torch.stack([scaled, form.state * state + form.output * base, delta])
        if self.stock is None and index > 0:
            return x_next
        # The second run may start after the first step, so that step's output is kept from the ordinary run too.
        previous, self.previous = self.previous, form.state * x.float() + form.output * guided.float()
        if previous is None or index == 0:
            return x_next
        change, size = self.previous - previous, FIRST_ERROR if index == 1 else LATER_ERRORS / len(self.course.times)
        return (x_next + change * (size * _rms(x_next.float()) / _rms(change).clamp(min=1e-12))).to(x_next.dtype)

    def finish(self) -> Recording:
        """What this run adds to a plan."""
        seen, self.seen, steps = self.seen, {}, len(self.course.times)
        gram, responses = np.zeros((3 * steps, 3 * steps)), np.zeros((steps, 3, 3))
        if self.stock is None:
            if len(seen) < steps:
                raise RuntimeError(f"calibration needs every step of a call, and got {len(seen)} of {steps}")
            self.stock = torch.stack([seen[index] for index in range(steps)], dim=1).cpu()
            if not self.stock.isfinite().all():
                raise FloatingPointError("this call gave NaN or infinity, so the plan has not recorded it")
            for block in self.stock.view(3 * steps, -1).split(BLOCK, dim=1):
                gram += (block.double() @ block.double().T).numpy() / self.stock.shape[-1]
            return Recording(self.course, self.stock.shape[2], gram, responses)

        for index in range(2, steps):  # the steps that an error has reached
            change = (seen[index].cpu().double() - self.stock[:, index]).transpose(0, 1)
            products = (change @ change.mT).numpy()  # [B, 3, 3]
            sound = (products[:, 0, 0] > 0) & np.isfinite(products).all((1, 2))
            responses[index] = (products[sound] / products[sound, :1, :1]).sum(0)
        return Recording(self.course, 0, gram, responses)
