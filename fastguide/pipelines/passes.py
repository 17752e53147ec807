"""Runs only the passes that a step needs, and hands the pipeline outputs of the shapes that it expects."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from fastguide.pipelines.batches import Pass, Rows, map_tensors, take
from fastguide.pipelines.caches import is_cached
from fastguide.pipelines.request import Report
from fastguide.sampling.flow import is_compiled
from fastguide.sampling.step import Step


@dataclass(frozen=True)
class Layout:
    """How a call's loop is laid out. What is None is guessed, and a call that finds a guess wrong starts again."""

    joint: bool | None = None  # whether both passes are one batch, or else two calls
    cond: int | None = None  # which half or call is the conditional one
    sign: float = 1.0  # what the guided prediction is multiplied by on its way to the scheduler
    first: int | None = None  # the number of the timestep that the loop starts at
    doubled_controls: bool | None = None  # whether a ControlNet runs both passes as one batch


class Restart(BaseException):
    """Ends a call within its first step. It is no `Exception`, so that no pipeline catches it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout


class Runner:
    def __init__(self, models: list[Any], report: Report) -> None:
        self.models, self.report = models, report
        self.can_slice = True

    @cached_property
    def cached(self) -> bool:
        return any(map(is_cached, self.models))

    @cached_property
    def compiled(self) -> bool:
        return any(map(is_compiled, self.models))

    def can_spare(self, step: Step) -> bool:
        """A compiled model gets all the unconditional pass or none of it, so that it meets only two batch sizes."""
        return (not step.guided or (step.rows is not None and not self.compiled)) and not self.cached

    def whole(self, call: Pass, counted: bool = True) -> Any:
        self.report.rows += counted * len(call)
        return call.run()

    def _part(self, call: Pass, rows: Rows, counted: bool) -> Any:
        """The output for some samples, or None if the model's arguments cannot be cut down to them."""
        if not self.can_slice:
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
            self.can_slice = False
            name = type(call.model).__name__
            warnings.warn(
                f"fg.guide could not run {name} on a part of its batch, so it runs all: {error}", stacklevel=2
            )
            return None
        self.report.rows += counted * len(part)
        return output

    def joint(self, call: Pass, step: Step, cond: int, counted: bool = True) -> Any:
        """Both passes as one batch. A sample that is not guided gets its conditional output twice."""
        half, like = len(call) // 2, tree_leaves(call.latents)[0]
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

    def second(self, call: Pass, step: Step, first_output: Any) -> Any:
        """The unconditional pass as a call of its own. A sample that is not guided gets its conditional output."""
        if (rows := step.rows) is None:
            return first_output
        if call.listed or (output := self._part(call, rows, True)) is None:
            return self.whole(call)
        return tree_map(lambda a, b: a.index_copy(0, rows, b) if isinstance(a, Tensor) else a, first_output, output)


def copied(output: Any) -> Any:
    """A CUDA graph writes its next output over this one."""
    return map_tensors(Tensor.clone, output)
