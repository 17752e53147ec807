"""One call of a pipeline, as a host of trajectories.

The pipeline runs its own loop, with its own guidance switched on, so that it encodes the negative prompt and offers
both passes. It calls stand-ins for its models, which run only what the step needs, and for its scheduler, which gets
the trajectory's answer as its prediction.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastguide.hosts.diffusers.identity import control_names, denoisers, guider_names
from fastguide.hosts.diffusers.model_call import ModelCall, embed, prompt_in
from fastguide.hosts.diffusers.options import Scale
from fastguide.hosts.diffusers.passes import Layout, Runner
from fastguide.hosts.diffusers.planning import Planning
from fastguide.hosts.diffusers.request import Refusal, Request
from fastguide.hosts.diffusers.scheduler import SchedulerCall, grid_of, position, view_position
from fastguide.hosts.diffusers.step_state import StepState
from fastguide.hosts.diffusers.watcher import plain
from fastguide.hosts.standins import stand_in
from fastguide.plans.course import Unplannable
from fastguide.sampling.guidance import Guidance, per_sample
from fastguide.sampling.report import Report
from fastguide.sampling.trajectory import Trajectory


class GuidedCall:
    def __init__(
        self,
        request: Request,
        pipe: Any,
        scale: Scale,
        prompts: int | None,
        layout: Layout,
        catch_up: Callable[[], Any] | None,
    ) -> None:
        """`catch_up` is called before the first pass."""
        self.request, self.pipe, self.scale, self.prompts, self.catch_up = request, pipe, scale, prompts, catch_up
        self.report, self.controls = Report(planner=request.report.planner), control_names(pipe)
        models = [*denoisers(pipe), *(vars(pipe)[name] for name in self.controls)]
        self.runner = Runner(models, self.report, layout, prompts)
        if self.report.planner and self.runner.cached:
            raise ValueError("a plan skips whole steps, which a cache in the model cannot follow: use one of the two")
        self.stand_ins: dict[int, Any] = {}
        self.started = False
        self.trajectory: Trajectory | None = None
        self.planning: Planning | None = None
        self.state: StepState | None = None
        self.first = self.index = 0  # the loop's first timestep among the scheduler's, and the step within the loop
        self.timestep: Any = None  # that the scheduler got last

    def stand_in(self, name: str, real: Any) -> Any:
        if id(real) not in self.stand_ins:
            if name == "scheduler":
                own = {"step": self.take_step, "set_timesteps": self.set_timesteps}
                methods = {k: functools.partial(v, real) for k, v in own.items()}
                made = stand_in(real, **{k: functools.wraps(getattr(real, k))(v) for k, v in methods.items()})
            elif "guider" in name:
                from fastguide.hosts.diffusers.two_passes import two_passes

                made = real if self.request.guidance.omega is None else copy.copy(two_passes())
            else:
                made = stand_in(real, __call__=functools.partial(self.run_model, real, name not in self.controls))
            self.stand_ins[id(real)] = made
        return self.stand_ins[id(real)]

    def end(self) -> None:
        if not vars(self.pipe).get("_interrupt"):
            if not self.runner.steps_taken and (self.request.changes or self.request.record):
                raise Refusal("it never stepped its scheduler")
            if not self.runner.steps_taken and self.report.planner:
                self.report.planner.decline(Unplannable("it never called its own denoiser and scheduler in turn"))
            self._end_loop()

    def release(self) -> None:
        """Drops all that holds tensors or refers back to the call."""
        if self.state is not None:
            self.state.close()
        self.stand_ins.clear()
        self.trajectory = self.planning = self.state = None

    def set_timesteps(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._end_loop()
        return scheduler.set_timesteps(*args, **kwargs)

    def _end_loop(self) -> None:
        """Some pipelines run several: one for each stretch of a video, say."""
        if self.state is not None and (self.state.skipped or not self.state.runs):
            raise Refusal("it runs its model outside its loop")
        if self.trajectory is not None:
            self.trajectory.end()
        self.trajectory = self.planning = self.state = self.timestep = None
        self.first = self.index = self.runner.batch = 0

    def _begin_loop(self, call: ModelCall) -> None:
        scheduler, guidance, layout = vars(self.pipe)["scheduler"], self.request.guidance, self.runner.layout
        timestep = call.arguments.get("timestep", call.arguments.get("timesteps"))
        self.first = (position(scheduler, timestep) or 0) if layout.first is None else layout.first
        if guidance.per_sample:
            guidance = self._for_batch(guidance, self.runner.conditional(call))
        if not self.runner.steps_taken:
            self.scale.hold()
        self.trajectory = Trajectory(guidance, *grid_of(scheduler, self.first, guidance), self.report)
        if self.report.planner:
            self.planning = Planning(self.trajectory, self.request, self.pipe, self.first)

    def _for_batch(self, guidance: Guidance, cond: ModelCall) -> Guidance:
        omega, prompts, layout = guidance.omega, self.prompts, self.runner.layout
        if guidance.learned and layout.cond and not layout.batched_cfg:
            raise Refusal("a learned schedule needs the prompt first, and it runs the unconditional pass first")
        if isinstance(omega, Tensor) and len(omega):  # the samples belong to the prompts in turn
            if len(omega) != (prompts or len(omega)) or len(cond) % len(omega):
                raise ValueError(
                    f"omega has {len(omega)} weights for {prompts or len(cond)} prompts: give one a prompt"
                )
            guidance = replace(guidance, omega=omega.repeat_interleave(len(cond) // len(omega)))
        like = tree_leaves(cond.latents)[0].new_empty(len(cond), 0)
        return guidance.for_batch(like, lambda: embed(prompt_in(cond.arguments)))

    def _begin_step(self, call: ModelCall) -> StepState:
        if isinstance(self.timestep, Tensor) and any(value is self.timestep for value in call.arguments.values()):
            self.index, self.timestep = self.index - 1, None  # the next window of the same step, as in Panorama
            if self.planning:
                self.planning.give_up("it steps its scheduler more than once for each timestep")
        if self.trajectory is not None and self.index == len(self.trajectory.steps):
            self._end_loop()
        if self.trajectory is None:
            self._begin_loop(call)
        assert self.trajectory is not None
        runs = self.planning is None or self.planning.runs(self.index, call)
        strict = self.request.changes or self.request.record
        # A plan by itself needs only the call's own weight, which the first step shows.
        watch = runs and (strict or (self.planning is not None and self.index == 0 and not guider_names(self.pipe)))
        return StepState(self.trajectory.steps[self.index], runs, self.runner, self.scale, watch, strict)

    def run_model(self, model: Any, denoiser: bool, /, *args: Any, **kwargs: Any) -> Any:
        call = ModelCall.of(model, tuple(map(plain, args)), {name: plain(value) for name, value in kwargs.items()})
        if not self.started and self.catch_up:
            self.catch_up()
        self.started = True
        if self.state is None:
            if not denoiser and self.request.guidance.per_sample and self.trajectory is None:
                return self.runner.note_control(call, True).whole(call, counted=False)  # the prompts are not known yet
            self.state = self._begin_step(call)
        if self.planning is None:
            return self.state.run(call, denoiser)
        return self.planning.run(self.state, call, denoiser)

    def take_step(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, state, request = SchedulerCall.of(scheduler, args, kwargs), self.state, self.request
        if state is None or not state.passes:
            if request.changes or request.record:
                raise Refusal("it steps its scheduler without having called its denoiser")
            if self.planning:
                self.planning.give_up("it steps its scheduler more often than it calls its denoiser")
            return call.converted(plain).run()
        here = self.first + self.index
        self._check_position(call, here)
        state.check(call)
        call = call.converted(plain)
        if request.record and state.runs:
            self.report.times.append(state.step.s)
            self.report.weights.append(per_sample(state.weight, call.sample))
        if self.planning:
            call = self.planning.answer(state, call)
        state.close()
        self.state, self.index, self.timestep = None, self.index + 1, call.timestep
        self.runner.steps_taken += 1
        if request.changes and not self.runner.guided_once and request.guidance.omega is not None:
            assert self.trajectory is not None
            if any(step.guided for step in self.trajectory.steps):
                raise Refusal(
                    "it ran no unconditional pass. A distilled model may have none, and other pipelines need a "
                    "negative prompt, or all of its embeddings"
                )
        return call.run_fused(state.step, here) if request.changes and call.is_euler(here) else call.run()

    def _check_position(self, call: SchedulerCall, here: int) -> None:
        if not (self.request.guidance.timed or self.request.record or self.planning):
            return
        found = (view_position if self.index else position)(call.scheduler, call.timestep)
        if found not in (None, here) and not self.index:
            self.runner.restart("the start of one of its loops cannot be told", first=found)
        repeated = isinstance(call.timestep, Tensor) and call.timestep is self.timestep
        if repeated or (found not in (None, here) and getattr(call.scheduler, "begin_index", None) is None):
            if self.request.guidance.timed:
                raise Refusal("it does not take its scheduler's timesteps in order")
            if self.planning:
                self.planning.give_up("it does not take its scheduler's timesteps in order")
