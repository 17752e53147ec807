"""One step of a pipeline's loop, from its calls of the models to the prediction that reaches its scheduler."""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from fastguide.hosts.diffusers.caches import calls_per_step
from fastguide.hosts.diffusers.model_call import ModelCall, overlap, stacked
from fastguide.hosts.diffusers.options import Scale
from fastguide.hosts.diffusers.passes import Runner
from fastguide.hosts.diffusers.request import Refusal
from fastguide.hosts.diffusers.scheduler import SchedulerCall
from fastguide.hosts.diffusers.watcher import GUIDED, Line, Watched, Watcher
from fastguide.sampling.step import Step
from fastguide.schedules import BoundSchedule

Run = Callable[[ModelCall, Any], Any]  # runs a call as far as the step needs it, given the output of the one before


class StepState:
    def __init__(self, step: Step, runs: bool, runner: Runner, scale: Scale, watch: bool, strict: bool) -> None:
        self.step, self.runs, self.runner, self.scale = step, runs, runner, scale
        self.watcher = Watcher(self._guide, strict) if watch else None
        self.passes: list[tuple[ModelCall, Run]] = []  # the denoiser's calls
        self.cfg_calls = 0  # how many of them came before the passes met
        self.outputs: dict[bool, Any] = {}  # of the denoiser's first call, and of a ControlNet's
        self.skipped = False  # whether any of an output is a placeholder
        self.weights: list[Tensor | float] = []  # that were used, for each line
        self.sign: float | None = None  # that a learned schedule has assumed: see `Layout.sign`

    def close(self) -> None:
        if self.watcher:
            self.watcher.close()
        self.scale.latest, self.passes, self.outputs = self.weight, [], {}

    @property
    def weight(self) -> Tensor | float:
        if len(self.weights) > 1 and isinstance(self.weights[0], Tensor):
            return torch.cat(self.weights)  # type: ignore[arg-type]
        return self.weights[0] if self.weights else 0.0

    def run(self, call: ModelCall, denoiser: bool, keep: Callable[[Any], Any] | None = None) -> Any:
        """What the pipeline gets for this call. `keep` sees it before the pipeline can change it."""
        watcher, runner = self.watcher, self.runner
        guides = watcher is not None and watcher.strict
        how = (self._for_denoiser if denoiser else self._for_control)(call) if guides else None
        self.skipped |= how is not None
        how = how or (lambda call, _: runner.whole(call, counted=denoiser))
        output = how(call, self.outputs.get(denoiser))
        self.outputs.setdefault(denoiser, output)
        if keep:
            keep(output)
        if not denoiser:
            return output
        self.passes.append((call, how))
        if watcher is None or watcher.mixed:
            return output
        self.cfg_calls += 1
        return watcher.watch(output, self.cfg_calls - 1)

    def _skips(self) -> bool:
        return self.step.guidance.omega is not None and not self.scale.off and self.runner.can_skip(self.step)

    def _for_control(self, call: ModelCall) -> Run | None:
        """How to run less than the whole call, if the step needs less."""
        step, runner, guidance = self.step, self.runner, self.step.guidance
        layout = runner.note_control(call, guidance.timed or guidance.per_sample).layout
        if self.watcher is None or self.watcher.mixed or not self._skips():
            return None
        if self.cfg_calls == 1 and not step.guided and not layout.batched_cfg and not layout.cond:
            return (lambda call, first: first) if False in self.outputs else None
        doubled = layout.doubled_controls and layout.batched_cfg is not False and len(call) == runner.control_batch
        if not doubled or (step.rows is not None and len(call) != runner.batch):
            return None
        runner.guess(call)
        return lambda call, _: runner.batched(call, step, counted=False)

    def _for_denoiser(self, call: ModelCall) -> Run | None:
        step, runner = self.step, self.runner
        runner.batch = runner.batch or len(call)
        if self.watcher and self.watcher.mixed:  # one more pass on the side, as in skip-layer guidance
            if len(self.passes) > self.cfg_calls or (self.cfg_calls == 1 and len(call) == runner.batch):
                raise Refusal("it guides more than once for each step of its scheduler")
            return None
        if self.cfg_calls == 2:
            raise Refusal("it runs more than two passes in a step")
        if self.cfg_calls == 1 and calls_per_step(call.model) == 1:
            raise ValueError("cache-dit would mix this pipeline's two passes: give it enable_separate_cfg=True")
        if runner.layout.doubled_controls and runner.control_batch % runner.batch:  # its two halves only looked alike
            runner.layout = replace(runner.layout, doubled_controls=False)
            if self.skipped:
                runner.restart("its ControlNet's batch cannot be told apart")
        if len(call) != runner.batch or not self._skips():
            return None
        layout = runner.guess(call)
        if layout.batched_cfg and not self.cfg_calls:
            return (lambda call, _: runner.batched(call, step)) if runner.slices else None
        if not layout.batched_cfg and not layout.cond and self.cfg_calls:
            return lambda call, first: runner.second(call, step, first)
        return None

    def _check_line(self, line: Line) -> None:
        cond, uncond, runner, guidance = line.cond.source, line.uncond.source, self.runner, self.step.guidance
        batched = cond.call == uncond.call
        if abs(abs(cond.start - uncond.start) - batched / 2) > 1e-9 or self.cfg_calls != 2 - batched:
            raise Refusal("its batch holds more than a conditional and an unconditional pass")
        place = _place(line)
        if line.weight < 0 and guidance.omega is not None and not self.scale.changed and not runner.guided_once:
            raise Refusal("its own scale is below 1, at which its conditional pass cannot be told from the other")
        if (batched, place) != (runner.layout.batched_cfg, runner.layout.cond):
            runner.layout = replace(runner.layout, batched_cfg=batched, cond=place)
            if self.skipped or guidance.per_sample or (runner.guided_once and guidance.omega is not None):
                runner.restart("it changes the order of its passes", doubled_controls=None)
        runner.guided_once = True
        self.scale.observe(line.weight)

    def _guide(self, line: Line) -> Tensor | None:
        """The result of the pipeline's CFG line, or None if that is what the pipeline is about to compute anyway."""
        layout = self.runner.layout
        if (
            line.weight < 0 and self.runner.guided_once and layout.cond != _place(line)
        ):  # its scale has fallen below 1/2
            line = Line(line.uncond, line.cond, -1 - line.weight, line.sign)
        self._check_line(line)
        step, guidance = self.step, self.step.guidance
        if guidance.omega is not None and self.scale.changed and not (guidance.constant or 0) > 0:
            raise ValueError(
                "a callback or an option such as use_dynamic_cfg changed guidance_scale, but omega sets the weight of "
                "every step: put the change into omega, or leave omega out"
            )
        omega = line.weight if guidance.omega is None or self.scale.changed else step.omega
        if guidance.rule is None and isinstance(omega, float) and math.isclose(omega, line.weight, rel_tol=1e-9):
            self.weights.append(omega)
            return None

        return self._combine(replace(step, omega=omega) if omega is not step.omega else step, line)

    def _combine(self, step: Step, line: Line) -> Tensor:
        call, source, cond, uncond = self.passes[0][0], line.cond.source, line.cond.value, line.uncond.value
        batch = len(call) // (2 if self.runner.layout.batched_cfg else 1)
        first, count = round(source.start * len(call)) % batch, round((source.stop - source.start) * len(call))
        rows, lone = slice(first, first + count), count == 1 and len(cond) != 1  # Z-Image has a line for each sample
        if count < batch:
            step = replace(step, omega=_of_rows(step.omega, rows))
        cond, uncond = (cond[None], uncond[None]) if lone else (cond, uncond)
        learned = isinstance(step.omega, BoundSchedule)
        if not learned and step.guidance.rule is None:
            self.weights.append(step.omega)  # type: ignore[arg-type]
            guided = step.at(self.weights[-1], cond, cond, uncond)
            return guided[0] if lone else guided

        x, part = overlap(stacked(self.runner.conditional(call).latents[rows]), cond) or (None, ...)
        if learned:
            if x is None:
                raise Refusal("a learned schedule needs the latents, and it shows none of its model's output's shape")
            self.sign = self.runner.layout.sign or (-1.0 if lone else line.sign)
            step = step if self.sign > 0 else replace(step, coefficients=step.coefficients.negated())
        operands = cond[part] if x is None else x, cond[part], uncond[part]
        self.weights.append(step.weight(*operands))
        guided = step.at(self.weights[-1], *operands)
        if guided.shape != cond.shape:  # the rest of the output is a variance
            guided, latents_part = cond.clone(), guided
            guided[part] = latents_part
        return guided[0] if lone else guided

    def check(self, call: SchedulerCall) -> None:
        """That what reaches the scheduler was made of the CFG line's result, if there are two passes."""
        watcher, prediction = self.watcher, call.prediction
        if watcher is None or not watcher.strict:
            return
        source, sign = watcher.origin(prediction) if type(prediction) is Watched else (None, None)
        if not watcher.conds:
            if self.cfg_calls > 1 or self.skipped or (source and source[1:] != (0, 1)):
                raise Refusal("what reaches its scheduler is not a combination of its two passes")
        elif source and source.call != GUIDED:
            raise Refusal("what reaches its scheduler is not the combination of its two passes")
        elif sign and self.sign and (found := sign * call.sign) != self.sign:
            self.runner.restart("it negates its prediction late, and only at times", sign=found)


def _place(line: Line) -> int:
    """`Layout.cond`."""
    cond, uncond = line.cond.source, line.uncond.source
    return int(cond.start > uncond.start) if cond.call == uncond.call else cond.call


def _of_rows(omega: Any, rows: slice) -> Any:
    """A step's weight for some of its samples."""
    if isinstance(omega, Tensor):
        return omega[rows] if omega.numel() > 1 else omega
    if not isinstance(omega, BoundSchedule):
        return omega
    parts: dict[str, Any] = {field.name: getattr(omega, field.name) for field in fields(omega)}
    parts |= {name: part[rows] for name, part in parts.items() if isinstance(part, Tensor) and len(part) > 1}
    return replace(omega, **parts)
