"""One turn of a pipeline's loop: from the outputs of its passes to the next state."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastguide.pipelines.batches import NO_LATENTS, leading
from fastguide.pipelines.request import Refusal
from fastguide.pipelines.solver import Handover
from fastguide.pipelines.tracing import GUIDED, Guidance, Trace, Traced, plain
from fastguide.sampling.step import Step
from fastguide.schedules import BoundSchedule


class Turn:
    """`settle(turn, guidance)` checks the pipeline's combination, and gives the step with the weight to use for it."""

    def __init__(self, step: Step, sign: float, settle: Callable[["Turn", Guidance], Step]) -> None:
        self.step, self.sign = step, sign
        self.settle: Callable[[Turn, Guidance], Step] | None = settle
        self.trace = Trace(self._guide)
        self.calls = 0  # of the denoiser
        self.spared = False  # whether any of an output is a placeholder
        self.latents: Callable[[], Any] = tuple  # the conditional pass's
        self.state: Tensor | None = None
        self.assumed_sign = self.fused = False
        self.own_weight: float | None = None  # the one that the pipeline would have used

    def close(self) -> None:
        """Drops what refers back to this turn, so that its tensors do not wait for the garbage collector."""
        self.trace.over, self.settle = True, None
        del self.trace

    def oriented(self, sign: float) -> Step:
        """The step for predictions that the scheduler takes with this sign."""
        opposite = {"flow": "times", "times": "flow"}.get(self.step.kind, self.step.kind)
        return self.step if sign > 0 else replace(self.step, kind=opposite)  # type: ignore[arg-type]

    def _state_like(self, cond: Tensor) -> Tensor:
        x = self.state if self.state is not None and self.state.shape == cond.shape else leading(self.latents(), cond)
        if x is None:
            raise Refusal(NO_LATENTS)
        return x

    def _guide(self, guidance: Guidance) -> Tensor:
        self.step = step = self.settle(self, guidance) if self.settle else self.step
        (source, cond, _), uncond = guidance.cond, guidance.uncond.value
        if not step.guided:
            return cond
        share = 0.5 if source.call == guidance.uncond.source.call else 1.0
        if source.stop - source.start < share - 1e-9:
            if step.stepper.rule is not None or not isinstance(step.omega, float):
                raise Refusal("it guides one sample at a time here, which takes only a hand-set weight and no rule")
            return step.combine(cond, cond, uncond)
        learned = isinstance(step.omega, BoundSchedule)
        self.assumed_sign = learned and self.state is None
        return self.oriented(self.sign).combine(self._state_like(cond) if learned else cond, cond, uncond)

    def outputs(self, handover: Handover) -> tuple[Tensor, Tensor | None] | None:
        """Checks what reaches the scheduler. Returns cond and uncond if it is only their combination, times `sign`."""
        prediction, self.state = handover.prediction, plain(handover.sample)
        terms = prediction.terms if isinstance(prediction, Traced) else ()
        cond = uncond = None
        if len(terms) == 2 and self.settle:
            guidance = self.trace.guidance(terms)
            self.step = self.settle(self, guidance)
            cond, uncond, self.sign = guidance.cond.value, guidance.uncond.value, guidance.factor
        elif not self.trace.found:
            if self.calls > 1 or self.spared or (terms and terms[0].source[1:3] != (0, 1)):
                raise Refusal("what reaches its scheduler is not a combination of its two passes")
            self.step = replace(self.step, omega=0.0, rows=None)
            if terms and abs(terms[0].factor) == 1:
                _, cond, self.sign = terms[0]
        elif terms and terms[0].source.call != GUIDED:
            raise Refusal("what reaches its scheduler is not the combination of its two passes")

        if cond is not None and cond.shape == self.state.shape and (self.sign > 0 or self.step.kind != "exploding"):
            return cond, uncond
        if terms and self.assumed_sign:
            self.sign = self.trace.evaluate(prediction).source.sign
        return None

    def conditional(self, prediction: Tensor) -> Tensor:
        """What `prediction` would have been without guidance, as far as can be told."""
        found = [guidance.cond.value for guidance in self.trace.found.values()]
        if not (isinstance(prediction, Traced) and len(found) == 1 and found[0].shape == prediction.shape):
            return plain(prediction)
        return found[0] * self.trace.evaluate(prediction).source.sign

    def advance(self, handover: Handover, next_position: int) -> Any:
        """What `scheduler.step` returns: the fused step if that is all there is to do, and otherwise its own."""
        if (outputs := self.outputs(handover)) is None or not handover.is_euler:
            return handover.run(plain)
        x, dtype, self.fused = plain(handover.sample), handover.prediction.dtype, True
        state = self.oriented(self.sign)(x.to(torch.promote_types(x.dtype, dtype)), *outputs)
        return handover.answer(state.to(dtype), next_position)
