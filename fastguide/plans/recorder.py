"""Recording one ordinary call, with the model's response to a small nudge of the state at every second step."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastguide.plans.course import Array, Course, Unplannable
from fastguide.plans.recording import Recording
from fastguide.plans.sketch import Sketch
from fastguide.step.linear import Prediction

NUDGE = 0.02  # as a share of the state's size
NEW_ERROR, NEW_ERROR_WITH_NOISE = 0.4, 2.0  # in a nudge, beside the one that is carried on
ABOVE_ROUNDING = 20  # the least nudge, in units of the outputs' rounding
PROBE_SHARE = 0.5  # of the call's own passes
MOST_BANDED_STEPS = 100  # the bands of a longer call would take too much memory, so it has one


class Sighting(NamedTuple):
    """What the model made of a state: its conditional output and the guided one, both in the host's units."""

    x: Tensor
    cond: Tensor
    guided: Tensor


def _rms(latent: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(latent.reshape(len(latent), -1), dim=1, dtype=torch.float32)
    return norms.view(-1, *[1] * (latent.ndim - 1)) / latent[0].numel() ** 0.5


def _unit(latent: Tensor) -> Tensor:
    return latent.div_(_rms(latent).clamp(min=1e-20))


def _probed_steps(passes: Array, reserve: float) -> set[int]:
    probed, allowance = set(), -reserve
    for index, cost in enumerate(passes):
        allowance += PROBE_SHARE * cost
        if index and allowance >= cost:
            probed.add(index)
            allowance -= cost
    return probed


class Recorder:
    """It waits for the device only in `finish`. `probed` holds the steps at which it wants a nudged state run too."""

    def __init__(self, course: Course, probes: bool, basis: Array | None, reserve: float = 0) -> None:
        """`basis` is that of earlier recordings of the course. `reserve` passes a sample are left out of the probes."""
        self.course, self.basis = course, basis
        self.probed = _probed_steps(course.passes, reserve) if probes else set()
        self.seen: dict[int, Tensor] = {}  # [3, B, C, K] for each step: the input, cond and delta
        self.changes: dict[int, Tensor] = {}  # the same, from a step to its probe
        self.state: Tensor | None = None  # of the step whose probe is running
        self.trend: Tensor | None = None  # of the step that was probed last, or of the first
        # The weights of the state and the output in what changes slowly: with added noise, only the denoised picture.
        self.trend_weights = course.pictures.tolist() if course.churn else [[0.0, 1.0]] * len(course.times)
        self.carried: Tensor | None = None
        self.waiting: dict[int, tuple[list[Tensor], torch.device]] = {}
        self.sketch: Sketch | None = None

    def _sketch(self, index: int, sighting: Sighting, form: Prediction) -> Tensor:
        banded = self.course.churn > 0 and len(self.course.times) <= MOST_BANDED_STEPS
        self.sketch = self.sketch or Sketch(sighting.x, banded)
        state, cond, guided = map(self.sketch.of, sighting)
        weight = float(self.course.weights[index])
        delta = (guided - cond) * (form.output / weight if weight else 0)  # which so includes what a rule does
        output = form.state * state + form.output * (cond if weight else guided)
        return torch.stack([state * float(self.course.scales[index]), output, delta])

    def _trend(self, index: int, x: Tensor, guided: Tensor, form: Prediction) -> Tensor:
        state, output = self.trend_weights[index]
        return (output * form.output * guided.float()).add_(x, alpha=state + output * form.state)

    @torch.no_grad()
    def observe(self, index: int, sighting: Sighting, form: Prediction) -> None:
        self.seen[index] = self._sketch(index, sighting, form)
        if index == 0 and self.probed:
            self.trend = self._trend(index, sighting.x, sighting.guided, form)

    @torch.no_grad()
    def nudged(self, index: int, x: Tensor, guided: Tensor, form: Prediction) -> Tensor:
        """The state for the probe of a step that was observed with this state and output. Probes come in order.

        A plan's error is partly new, along the trend's latest change, and partly what the model has made of the
        earlier errors, which lies where it amplifies most. The nudge is made in the same way.
        """
        previous, self.state, self.trend = self.trend, x, self._trend(index, x, guided, form)
        assert previous is not None
        direction = _unit(previous.neg_().add_(self.trend))
        if self.carried is not None:
            direction = _unit(
                _unit(self.carried).add_(direction, alpha=NEW_ERROR_WITH_NOISE if self.course.churn else NEW_ERROR)
            )
        size, self.carried = max(NUDGE, ABOVE_ROUNDING * self.course.rounding), None
        return direction.mul_(size * _rms(x)).add_(x).to(x.dtype)

    def postpone(self, index: int, x: Tensor, guided: Tensor) -> None:
        """Keeps what `nudged` needs in the host's memory, for a probe that is to run after the call."""
        if index in self.probed:
            self.waiting[index] = [latent.detach().to("cpu", copy=True) for latent in (x, guided)], x.device

    def nudged_later(self, index: int, form: Prediction) -> Tensor:
        (x, guided), device = self.waiting.pop(index)
        return self.nudged(index, x.to(device), guided.to(device), form)

    @torch.no_grad()
    def observe_probe(self, index: int, sighting: Sighting, form: Prediction) -> None:
        """Also carries the nudge on to the next probe, as the sampler would if the response stayed as it is."""
        self.changes[index] = self._sketch(index, sighting, form) - self.seen[index]
        assert self.state is not None
        assert self.trend is not None
        here, there = self.course.solver[[index, min((k for k in self.probed if k > index), default=-1)]]
        kept = there[0] / here[0] if here[0] else 0.0
        state, output = self.trend_weights[index]
        gain = (there - kept * here)[1:].sum() / output
        response = self._trend(index, sighting.x, sighting.guided, form).sub_(self.trend).mul_(gain)
        response.add_(sighting.x.float() - self.state, alpha=kept - gain * state)
        self.carried, self.state = response.nan_to_num_(), None

    def finish(self) -> Recording:
        """What the call adds to a plan, even if it has ended early."""
        steps, sketch = len(self.seen), self.sketch
        assert sketch is not None
        seen = torch.stack([self.seen[index] for index in range(steps)], dim=1).cpu().numpy()
        if not np.isfinite(seen).all():
            raise Unplannable("it gave NaN or infinity")
        # The last step's input is nearly the picture.
        basis = sketch.principal_channels(seen[0, -1]) if self.basis is None or not sketch.spectrum else self.basis
        count, by_band = len(sketch.elements), functools.partial(sketch.by_band, basis)

        gram, responses = np.zeros((count, 3 * steps, 3 * steps)), np.zeros((count, steps, 3, 3))
        for sample in range(samples := seen.shape[2]):
            gram += [part @ part.T for part in by_band(seen[:, :, sample].reshape(3 * steps, *seen.shape[3:]))]
        for index, change in self.changes.items():
            parts = by_band(change.transpose(0, 1).cpu().numpy())
            products = np.stack([part @ part.swapaxes(1, 2) for part in parts])  # [F, B, 3, 3]
            squares = products[:, :, 0, 0].sum(0)
            sound = (squares > 0) & np.isfinite(products).all((0, 2, 3))
            responses[:, index] = (products[:, sound] / squares[sound, None, None]).sum(1)
        basis = basis if sketch.spectrum else np.eye(self.course.channels)
        return Recording(self.course.until(steps), samples, gram, responses, samples * sketch.elements, basis)
