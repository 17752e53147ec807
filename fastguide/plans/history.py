"""What a planned call holds of its earlier steps, and the answers that it mixes from them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastguide.plans import bands
from fastguide.plans.course import Array
from fastguide.plans.fit import DETERMINISTIC, NOISY
from fastguide.plans.route import Router
from fastguide.step.linear import MAX_HISTORY, Mix, Prediction, linear_step


class Outputs(NamedTuple):
    """The model's fresh outputs, which `form` turns into a velocity. Without them a step is forecast."""

    cond: Tensor
    uncond: Tensor | None
    omega: Tensor | float
    form: Prediction


class FusedHistory:
    """For deterministic samplers: the latest outputs, and one fused pass for each answer together with its check."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.outputs: list[Tensor] = []  # newest first

    def clear(self) -> None:
        self.outputs = []

    def mix(
        self, index: int, x: Tensor, fresh: Outputs | None, weights: Array, forecast: Array, form: Prediction
    ) -> tuple[Tensor, Tensor | None]:
        """The answer as a prediction of this `form`, and with `fresh` the sums of `linear_step` for the `forecast`.

        `weights` and `forecast` are those of step `index`, from a `Fit`.
        """
        state, newest, *others = (weights[0] / form.output).tolist()
        options: dict[str, Any] = {"s": 0.0, "t": 1.0, "backend": self.backend}
        if fresh is None:
            (cond, *earlier), uncond, options["omega"] = self.outputs, None, 0.0
        else:
            cond, uncond, options["omega"], options["prediction"] = fresh
            earlier, full = self.outputs[:MAX_HISTORY], len(self.outputs) == DETERMINISTIC.outputs
            dtype = torch.promote_types(x.dtype, cond.dtype)
            options["keep"] = self.outputs[-1] if full else torch.empty_like(x, dtype=dtype)
            options["forecast"] = forecast[0, : 1 + len(earlier)].tolist() if earlier else ()
            self.outputs = [options["keep"], *earlier]
        mix = Mix(state - form.state / form.output, newest, tuple(others[: len(earlier)]))
        return linear_step(x, cond, uncond, mix=mix, history=earlier, **options)


class BandedHistory:
    """For samplers that add noise: the terms of `NOISY` as cosine coefficients, with a weight for each band."""

    def __init__(self, router: Router, backend: str) -> None:
        self.router, self.backend = router, backend
        self.spectrum: bands.Spectrum | None = None
        self.clear()

    def _prepare(self, like: Tensor) -> bands.Spectrum:
        basis, pool_of = self.router.basis, self.router.expected.pool_of
        self.spectrum = bands.Spectrum(like, _beside(basis, like))
        band_of = bands.groups(len(basis))[:, None, None, None] * bands.RINGS + self.spectrum.rings
        self.pools = _beside(pool_of[band_of % len(pool_of)], like).long()  # [C, 1, H, W]
        return self.spectrum

    def clear(self) -> None:
        self.held: list[list[Tensor]] = [[], [], []]  # as in `Terms`

    def _sum(self, state: Tensor, weights: Array) -> Tensor:
        first, *others = _beside(weights.T, state)
        total, start = first[self.pools] * state, 0
        for terms, count in zip(self.held, NOISY, strict=True):
            for weight, term in zip(others[start:], terms, strict=False):
                total.addcmul_(weight[self.pools], term)
            start += count
        return total

    def mix(
        self, index: int, x: Tensor, fresh: Outputs | None, weights: Array, forecast: Array, form: Prediction
    ) -> tuple[Tensor, Tensor | None]:
        """As `FusedHistory.mix`, but its second sum is of the denoised picture."""
        spectrum = self.spectrum or self._prepare(x)
        state, sums, (outputs, states, _) = spectrum.of(x), None, self.held
        if fresh is not None:
            options: dict[str, Any] = {"mix": Mix(0.0, 1.0), "prediction": fresh.form, "backend": self.backend}
            output = spectrum.of(linear_step(x.float(), *fresh[:2], omega=fresh.omega, s=0, t=1, **options)[0])
            if outputs:
                of_state, of_output = self.router.gauges[index].tolist()
                parts = self._sum(state, forecast).sub_(output), (of_state * state).add_(output, alpha=of_output)
                sums = torch.stack([torch.linalg.vector_norm(part.flatten(1), dim=1) for part in parts], 1).square()
            self.held[:2] = [output, *outputs][: NOISY.outputs], [state, *states][: NOISY.states]
        self.held[2] = [state, self._sum(state, weights)]
        answer = spectrum.back(self.held[2][1]).sub_(x, alpha=form.state).div_(form.output)
        return answer.to(x.dtype), sums


def _beside(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array.astype(np.float32, order="C")).to(like.device, non_blocking=like.is_cuda)
