"""One call of a classic pipeline under our guidance.

The pipeline runs its own loop, with its own guidance switched on, so that it encodes the negative prompt and offers
both passes. It calls stand-ins for its models, which run only what the step needs, and for its scheduler.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastguide.pipelines.batches import Pass, embed, prompt_in
from fastguide.pipelines.caches import calls_per_step
from fastguide.pipelines.identity import control_names, denoisers
from fastguide.pipelines.options import Scale
from fastguide.pipelines.passes import Layout, Restart, Runner, copied
from fastguide.pipelines.planned import PlannedLoop
from fastguide.pipelines.request import Refusal, Request
from fastguide.pipelines.solver import Handover, make_stepper, position, view_position
from fastguide.pipelines.standins import StandIn
from fastguide.pipelines.tracing import Guidance, plain
from fastguide.pipelines.turn import Turn
from fastguide.sampling.pilots import Calibrating
from fastguide.sampling.step import Step
from fastguide.sampling.stepper import Stepper
from fastguide.sampling.weights import per_sample
from fastguide.schedules import BoundSchedule


class GuidedCall:
    def __init__(
        self,
        request: Request,
        pipe: Any,
        scale: Scale,
        prompts: int | None,
        layout: Layout,
        earlier: Sequence[Calibrating],
    ) -> None:
        """`earlier` has the loops of the ordinary call, if this is the second run of a calibration."""
        self.request, self.pipe, self.scale, self.prompts, self.layout = request, pipe, scale, prompts, layout
        self.controls = control_names(pipe)
        self.runner = Runner([*denoisers(pipe), *(pipe.__dict__[name] for name in self.controls)], request.report)
        self.watching = request.watched
        self.earlier = iter(earlier)
        self.planned: list[PlannedLoop] = []  # one for each loop so far
        if request.planned and self.runner.cached:
            raise ValueError("a plan skips whole steps, which a cache in the model cannot follow: use one of the two")
        self.stand_ins: dict[int, StandIn] = {}
        self.steps_taken = 0
        self.guided_once = False
        self.control_batch = 0
        self.turn: Turn | None = None
        self.stepper: Stepper | None = None
        self.begin_loop()
        request.report.clear()

    def begin_loop(self) -> None:
        """Some pipelines run several: one for each stretch of a video, say."""
        if self.turn is not None and self.turn.spared:
            raise Refusal("it runs its model outside its loop")
        self.check_ended()
        self.stepper = None
        self.turn, self.first, self.index, self.batch = None, 0, 0, 0
        self.calls: list[bool] = []  # of this step, True for the denoiser's and False for a ControlNet's
        self.outputs: dict[tuple[bool, int], Any] = {}  # the latest of each of those calls

    def check_ended(self) -> None:
        if self.planned and self.stepper is not None and not self.pipe.__dict__.get("_interrupt"):
            self.planned[-1].check_ended(self.index, len(self.stepper.steps))

    def stand_in(self, name: str, real: Any) -> StandIn:
        if id(real) not in self.stand_ins:
            if name == "scheduler":
                own = {"step": self.take_step, "set_timesteps": self.set_timesteps}
                methods = {k: functools.wraps(getattr(real, k))(functools.partial(v, real)) for k, v in own.items()}
            else:
                methods = {"__call__": functools.partial(self.run_model, real, name not in self.controls)}  # type: ignore[dict-item]
            self.stand_ins[id(real)] = StandIn(real, **methods)
        return self.stand_ins[id(real)]

    def set_timesteps(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.begin_loop()
        return scheduler.set_timesteps(*args, **kwargs)

    def _guess(self, call: Pass) -> None:
        """Settles on a layout before the first step has shown it."""
        joint = self.layout.joint
        if joint is None:
            joint = len(call) != self.prompts and call.doubled()
        cond = int(joint and not call.listed) if self.layout.cond is None else self.layout.cond
        self.layout = replace(self.layout, joint=joint, cond=cond)

    def _conditional(self, call: Pass) -> Pass:
        self._guess(call)
        half, cond = len(call) // 2, self.layout.cond or 0
        return call.take(slice(cond * half, (cond + 1) * half)) if self.layout.joint else call

    def _start(self, call: Pass) -> Stepper:
        request, scheduler, omega = self.request, self.pipe.__dict__["scheduler"], self.request.omega
        timestep = call.arguments.get("timestep", call.arguments.get("timesteps"))
        self.first = (position(scheduler, timestep) or 0) if self.layout.first is None else self.layout.first
        if request.per_sample:
            cond = self._conditional(call)
            if request.learned and self.layout.cond and not self.layout.joint:
                raise Refusal("a learned schedule needs the prompt first, and it runs the unconditional pass first")
            like = tree_leaves(cond.latents)[0].new_empty(len(cond), 0)
            omega = request.for_batch(like, self.prompts, lambda: embed(prompt_in(cond.arguments)))
        if not self.steps_taken:
            self.scale.hold()
        if request.planned:
            self.planned.append(PlannedLoop(request, self.pipe, self.first, self.earlier))
        shown = request.record or self.scale.shown
        return make_stepper(scheduler, self.first, request, omega, record=request.learned and shown)

    def run_model(self, model: Any, denoiser: bool, /, *args: Any, **kwargs: Any) -> Any:
        call = Pass.of(model, tuple(map(plain, args)), {name: plain(value) for name, value in kwargs.items()})
        key = denoiser, self.calls.count(denoiser)
        self.calls.append(denoiser)
        if self.stepper is None and (denoiser or not self.request.per_sample):
            self.stepper = self._start(call)
        if self.stepper is not None and self.turn is None:
            if not self.planned or self.planned[-1].runs(self.index):
                self.turn = Turn(self.stepper.steps[self.index], self.layout.sign, self._settle)
            elif key in self.outputs:  # a step that needs no model: the scheduler will not look at this
                return self.outputs[key]
        if not denoiser and not self.control_batch:
            self.control_batch = len(call)
            if self.layout.doubled_controls is None and (self.request.timed or self.request.per_sample):
                self.layout = replace(self.layout, doubled_controls=call.doubled())
        if self.turn is None or not self.watching:
            self.outputs[key] = self.runner.whole(call, denoiser)
            return self.outputs[key]
        return self._denoise(self.turn, call, key) if denoiser else self._control(self.turn, call, key)

    def _spares(self, step: Step) -> bool:
        return self.request.omega is not None and not self.scale.off and self.runner.can_spare(step)

    def _control(self, turn: Turn, call: Pass, key: tuple[bool, int]) -> Any:
        step, output = turn.step, None
        doubled = self.layout.doubled_controls and self.layout.joint is not False
        if self._spares(step) and not turn.trace.mixed:
            if turn.calls == 1 and not step.guided and not self.layout.joint and not self.layout.cond:
                output = self.outputs.get((False, 0))
            elif doubled and len(call) == self.control_batch and (step.rows is None or len(call) == self.batch):
                self._guess(call)
                output = self.runner.joint(call, step, self.layout.cond or 0, counted=False)
        turn.spared |= output is not None
        self.outputs[key] = self.runner.whole(call, False) if output is None else output
        return self.outputs[key]

    def _denoise(self, turn: Turn, call: Pass, key: tuple[bool, int]) -> Any:
        step, self.batch = turn.step, self.batch or len(call)
        if turn.trace.mixed:  # one more pass on the side, as in skip-layer guidance
            if key[1] > turn.calls or (turn.calls == 1 and len(call) == self.batch):
                raise Refusal("it guides more than once for each step of its scheduler")
            self.outputs[key] = self.runner.whole(call)
            return self.outputs[key]
        if turn.calls == 2:
            raise Refusal("it runs more than two passes in a step")
        if turn.calls == 1 and calls_per_step(call.model) == 1:
            raise ValueError("cache-dit would mix this pipeline's two passes: give it enable_separate_cfg=True")
        if self.layout.doubled_controls and self.control_batch % self.batch:  # its two halves only looked alike
            self.layout = replace(self.layout, doubled_controls=False)
            if turn.spared:
                self._restart(self.layout, "its ControlNet's batch cannot be told apart")
        turn.calls += 1
        spares = self._spares(step) and len(call) == self.batch
        if turn.calls == 1:
            turn.latents = lambda: self._conditional(call).latents
            if spares:
                self._guess(call)
        if spares and self.layout.joint and turn.calls == 1:
            turn.spared, output = True, self.runner.joint(call, step, self.layout.cond or 0)
        elif spares and not self.layout.joint and not self.layout.cond and turn.calls == 2:
            turn.spared, output = True, self.runner.second(call, step, self.outputs[True, 0])
        else:
            output = self.runner.whole(call)
            self.outputs[key] = output = copied(output) if turn.calls == 1 and not self.layout.joint else output
            return turn.trace.watch(output, key[1])
        self.outputs[key] = output
        return turn.trace.watch(copied(output) if turn.calls == 2 else output, key[1])

    def _settle(self, turn: Turn, guidance: Guidance) -> Step:
        cond, uncond = guidance.cond.source, guidance.uncond.source
        joint = cond.call == uncond.call
        if abs(abs(cond.start - uncond.start) - joint / 2) > 1e-9 or turn.calls != 2 - joint:
            raise Refusal("its batch holds more than a conditional and an unconditional pass")
        place = int(cond.start > uncond.start) if joint else cond.call
        if self.request.omega is not None and guidance.weight < 0 and not self.scale.changed:
            raise Refusal("its own scale is below 1, at which its conditional pass cannot be told from the other")
        if (joint, place) != (self.layout.joint, self.layout.cond):
            self.layout = replace(self.layout, joint=joint, cond=place)
            if turn.spared or self.request.per_sample or (self.guided_once and self.request.timed):
                self._restart(replace(self.layout, doubled_controls=None), "it changes the order of its passes")
        self.guided_once, turn.own_weight = True, guidance.weight
        self.scale.observe(guidance.weight)
        if self.request.omega is not None and not self.scale.changed:
            return turn.step
        if self.request.omega is not None and not (self.request.constant or 0) > 0:
            raise ValueError(
                "a callback or an option such as use_dynamic_cfg changed guidance_scale, but omega sets the weight of "
                "every step: put the change into omega, or leave omega out"
            )
        return replace(turn.step, omega=guidance.weight, rows=None)

    def _restart(self, layout: Layout, otherwise: str) -> None:
        raise Refusal(otherwise) if self.steps_taken else Restart(layout)

    def take_step(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        handover, turn, stepper = Handover(scheduler, args, kwargs), self.turn, self.stepper
        if stepper is None or True not in self.calls:
            raise Refusal("it steps its scheduler without having called its denoiser")
        here = self.first + self.index
        found = (view_position if self.index else position)(scheduler, handover.timestep)
        if found not in (None, here) and not self.index:
            self._restart(replace(self.layout, first=found), "the start of one of its loops cannot be told")
        if (
            found not in (None, here)
            and (self.request.timed or self.planned)
            and getattr(scheduler, "begin_index", None) is None
        ):
            raise Refusal("it does not take its scheduler's timesteps in order")

        if turn is None:
            result = handover.answer(handover.sample, here + 1)
        elif self.planned:
            result = self.planned[-1].advance(turn, handover, here + 1)
        else:
            result = turn.advance(handover, here + 1) if self.watching else handover.run(plain)
        if turn is not None and self.watching:
            self._conclude(turn, handover.sample)
        if turn is not None:
            turn.close()
        self.turn, self.calls, self.index, self.steps_taken = None, [], self.index + 1, self.steps_taken + 1
        if self.index == len(stepper.grid.times) - 1:
            self.begin_loop()
        return result

    def _conclude(self, turn: Turn, state: Tensor) -> None:
        step, request = turn.step, self.request
        if turn.assumed_sign and turn.sign != self.layout.sign:
            self._restart(replace(self.layout, sign=turn.sign), "it negates its prediction late, and only at times")
        if not self.guided_once and request.omega is not None and any(other.guided for other in step.stepper.steps):
            raise Refusal(
                "it ran no unconditional pass. A distilled model may have none, and other pipelines need a "
                "negative prompt, or all of its embeddings"
            )
        omega = step.omega
        weight = step.stepper.weights.get(step.index, 0.0) if isinstance(omega, BoundSchedule) else omega
        self.scale.latest = weight
        adds_nothing = not (turn.fused or request.rule or request.record or request.planned)
        if adds_nothing and request.constant and math.isclose(turn.own_weight or 0, request.constant, rel_tol=1e-9):
            self.watching = False  # the pipeline's own arithmetic gives this very weight, and is then the cheapest
        if request.record:
            request.report.times.append(step.s)
            request.report.weights.append(per_sample(weight, state))
