"""Runs only the passes that a step needs, and hands the pipeline outputs of the shapes that it expects."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from fastguide.hosts.diffusers.caches import is_cached, mixes_samples
from fastguide.hosts.diffusers.model_call import ModelCall, Rows, map_tensors, take
from fastguide.hosts.diffusers.request import Refusal
from fastguide.sampling.flow import is_compiled
from fastguide.sampling.report import Report
from fastguide.sampling.step import Step


@dataclass(frozen=True)
class Layout:
    """How a call's loop is laid out. What is None is guessed, and a call that finds a guess wrong starts again."""

    batched_cfg: bool | None = None  # whether both passes are one batch, or else two calls
    cond: int | None = None  # which half or call is the conditional one
    sign: float | None = None  # of the scheduler's velocity, against the outputs that the CFG line combines
    first: int | None = None  # the number of the timestep that the loop starts at
    doubled_controls: bool | None = None  # whether a ControlNet runs both passes as one batch


class Restart(BaseException):
    """Ends a call within its first step. It is no `Exception`, so that no pipeline catches it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout


class Runner:
    """The models of one call, and what is known so far of how the pipeline calls them."""

    def __init__(self, models: list[Any], report: Report, layout: Layout, prompts: int | None) -> None:
        self.models, self.report, self.layout, self.prompts = models, report, layout, prompts
        self.batch = self.control_batch = 0  # of the loop's first call of the denoiser, and of a ControlNet
        self.steps_taken = 0
        self.guided_once = False

    def restart(self, otherwise: str, **corrections: Any) -> None:
        """Starts the call again with a better layout, or gives this reason if it is too late for that."""
        raise Refusal(otherwise) if self.steps_taken else Restart(replace(self.layout, **corrections))

    def guess(self, call: ModelCall) -> Layout:
        """The layout, with a guess for what no CFG line has shown yet."""
        batched, cond = self.layout.batched_cfg, self.layout.cond
        if batched is None or cond is None:
            batched = len(call) != self.prompts and call.doubled() if batched is None else batched
            cond = int(batched and not call.listed) if cond is None else cond
            self.layout = replace(self.layout, batched_cfg=batched, cond=cond)
        return self.layout

    def conditional(self, call: ModelCall) -> ModelCall:
        layout, half = self.guess(call), len(call) // 2
        return call.take(slice(half, None) if layout.cond else slice(half)) if layout.batched_cfg else call

    def note_control(self, call: ModelCall, may_skip: bool) -> Self:
        if not self.control_batch:
            self.control_batch = len(call)
            if self.layout.doubled_controls is None and may_skip:
                self.layout = replace(self.layout, doubled_controls=call.doubled())
        return self

    @cached_property
    def slices(self) -> bool:
        """Whether the models can run a part of a batch."""
        return not any(map(mixes_samples, self.models))

    @cached_property
    def cached(self) -> bool:
        return any(map(is_cached, self.models))

    @cached_property
    def compiled(self) -> bool:
        return any(map(is_compiled, self.models))

    def can_skip(self, step: Step) -> bool:
        """A compiled model gets all the unconditional pass or none of it, so that it meets only two batch sizes."""
        return (not step.guided or (step.rows is not None and not self.compiled)) and not self.cached

    def whole(self, call: ModelCall, counted: bool = True) -> Any:
        self.report.rows += counted * len(call)
        return call.run()

    def _part(self, call: ModelCall, rows: Rows, counted: bool) -> Any:
        """The output for some samples, or None if the model's arguments cannot be cut down to them."""
        if not self.slices:
            return None
        part = call.take(rows)
        try:
            output = part.run()
            first = tree_leaves(output, is_leaf=lambda value: isinstance(value, list))[0]
            if counted and len(first) != len(part):
                raise ValueError(f"it returned {len(first)} samples for {len(part)}")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            self.slices = False
            name = type(call.model).__name__
            warnings.warn(
                f"fg.guide could not run {name} on a part of its batch, so it runs all: {error}", stacklevel=2
            )
            return None
        self.report.rows += counted * len(part)
        return output

    def batched(self, call: ModelCall, step: Step, counted: bool = True) -> Any:
        """Both passes as one batch. A sample that is not guided gets its conditional output twice."""
        half, like, cond = len(call) // 2, tree_leaves(call.latents)[0], self.layout.cond or 0
        own = torch.arange(half, device="cpu" if call.listed else like.device)
        rows: Rows
        if step.rows is None:
            rows, others = slice(cond * half, (cond + 1) * half), own
        else:
            guided = step.rows.to(own.device)
            rows = torch.cat([own + cond * half, guided + (1 - cond) * half])
            others = own.index_copy(0, guided, torch.arange(half, len(rows), device=own.device))
        if (output := self._part(call, rows, counted)) is None:
            return self.whole(call, counted)
        size = half if isinstance(rows, slice) else len(rows)
        return take(output, torch.cat([others, own] if cond else [own, others]), size, call.listed)

    def second(self, call: ModelCall, step: Step, first_output: Any) -> Any:
        """The unconditional pass as a call of its own. A sample that is not guided gets its conditional output."""
        if (rows := step.rows) is None:
            return map_tensors(Tensor.clone, first_output)  # the pipeline may write into either
        if call.listed or (output := self._part(call, rows, True)) is None:
            return self.whole(call)
        return tree_map(lambda a, b: a.index_copy(0, rows, b) if isinstance(a, Tensor) else a, first_output, output)
