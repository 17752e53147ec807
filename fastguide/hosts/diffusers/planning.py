"""What one loop of a pipeline does for a plan: it leaves the models out of a step, and runs them again for a probe."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastguide.hosts.diffusers.identity import denoisers, describe, guider_names
from fastguide.hosts.diffusers.model_call import ModelCall, map_tensors
from fastguide.hosts.diffusers.probes import sight
from fastguide.hosts.diffusers.request import Request
from fastguide.hosts.diffusers.scheduler import SchedulerCall
from fastguide.hosts.diffusers.step_state import StepState
from fastguide.plans.course import Course, Unplannable
from fastguide.runtime.fingerprints import fingerprint
from fastguide.sampling.steadiness import Steadiness
from fastguide.sampling.trajectory import Sampler, Trajectory
from fastguide.step.arguments import LATENT_DTYPES
from fastguide.step.linear import Prediction


class Planning:
    def __init__(self, trajectory: Trajectory, request: Request, pipe: Any, first: int) -> None:
        self.trajectory, self.request, self.pipe, self.first = trajectory, request, pipe, first
        self.calls: list[Hashable] = []  # of this step
        self.earlier_calls: list[Hashable] = []  # of the step before
        self.placeholders: dict[Hashable, Any] = {}
        self.outputs: list[Any] = []  # the denoiser's, in a step that is recorded
        self.steadiness, self.changed = Steadiness(), False

    @property
    def plans(self) -> bool:
        """Whether the loop is forecast or recorded, or may turn out to be when its first step ends."""
        return not self.earlier_calls or bool(self.trajectory.forecaster or self.trajectory.recorder)

    def give_up(self, reason: str) -> None:
        self.trajectory.abandon(Unplannable(reason))

    def _changes(self, call: ModelCall) -> bool:
        inputs = [call.model, len(call), vars(self.pipe).get("_guidance_scale"), *tree_leaves(call.arguments)]
        return self.plans and self.steadiness.breaks(len(self.calls), inputs)

    def runs(self, index: int, call: ModelCall) -> bool:
        """Whether the step that begins with this call needs the models."""
        if self._changes(call) or self.changed:
            self.trajectory.interrupt(index)
        self.changed = False
        return self.trajectory.runs(index)

    def run(self, state: StepState, call: ModelCall, denoiser: bool) -> Any:
        """In a step that needs no model, the pipeline gets an earlier output, which its scheduler will never see."""
        self.changed |= bool(self.calls) and self._changes(call)
        self.calls.append(key := (len(self.calls), denoiser, len(call)))
        if not state.runs and key in self.placeholders:
            state.passes += [(call, lambda *_: None)] * denoiser
            return map_tensors(Tensor.clone, self.placeholders[key])

        def keep(output: Any) -> None:
            if self.plans:
                self.placeholders[key] = map_tensors(Tensor.clone if denoiser else _zeros, output)
                self.outputs += [self.placeholders[key]] * denoiser

        self.placeholders.pop(key, None)
        return state.run(call, denoiser, keep)

    def _course(self, state: StepState, call: SchedulerCall) -> Course:
        x, prediction, trajectory = call.sample, call.prediction, self.trajectory
        if not (isinstance(x, Tensor) and isinstance(prediction, Tensor) and x.shape == prediction.shape):
            raise Unplannable("its scheduler takes no prediction of the shape of the latents")
        if not {x.dtype, prediction.dtype} <= set(LATENT_DTYPES):
            raise Unplannable(f"its latents are {x.dtype}")
        if len({step.s for step in trajectory.steps}) == 1 < len(trajectory.steps):
            raise Unplannable(f"{type(call.scheduler).__name__} does not give each step's noise level")
        steps = len(trajectory.steps)
        if isinstance(announced := vars(self.pipe).get("_num_timesteps"), int) and 0 < announced < steps:
            steps = announced  # as with denoising_end
        linear, scales = call.dry_run(self.first, steps)
        linear = linear._replace(solver=linear.solver * np.array([1, *[self._form(call).output] * steps]))
        own, guiders = self.request.guidance.omega is None, [vars(self.pipe)[k] for k in guider_names(self.pipe)]
        dtypes = [v.dtype for v in tree_leaves([x, self.outputs]) if isinstance(v, Tensor) and v.is_floating_point()]
        sampler, name = Sampler(linear, scales), fingerprint(*guiders) if guiders and own else ""
        return trajectory.course(sampler, x, dtypes, float(state.weight) if own else 0.0, name)

    def _form(self, call: SchedulerCall) -> Prediction:
        return Prediction(0.0, self.trajectory.steps[0].coefficients.slope.output * call.sign)

    def answer(self, state: StepState, call: SchedulerCall) -> SchedulerCall:
        """`call`, with the trajectory's answer as its prediction."""
        trajectory, guidance, index = self.trajectory, self.request.guidance, state.step.index
        if not self.earlier_calls:
            former = [(fingerprint(repr(guidance.omega), guidance.rule), True)] if guider_names(self.pipe) else []
            trajectory.begin(lambda: self._course(state, call), [self._form(call)] * len(trajectory.steps), former)
            trajectory.backbone = describe(denoisers(self.pipe)[0]) if trajectory.recorder else None
        outputs, self.outputs = self.outputs, []
        self.changed |= bool(self.earlier_calls) and len(self.calls) != len(self.earlier_calls)
        self.calls, self.earlier_calls = [], self.calls
        seen, look = sight(state.passes, outputs if trajectory.records(index) else [], call.sample, call.prediction)
        return call.with_prediction(trajectory.answer_guided(index, seen, look, postpone=False))


def _zeros(like: Tensor) -> Tensor:
    """A ControlNet's outputs are large, and only a denoiser that does not run would read them."""
    return like.new_zeros(()).expand_as(like)
