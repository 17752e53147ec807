"""One call of a classic pipeline under our guidance.

The pipeline runs its own loop with its own guidance switched on, so that it encodes the negative prompt and offers
both passes. We run only the passes that the step needs, keep their outputs, and hand the pipeline a placeholder for
its own combination. Our wrapper of `scheduler.step` then ignores what it made of that.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastguide.pipelines.families import Arguments, Passes
from fastguide.pipelines.identity import denoisers, schedule_of
from fastguide.pipelines.run import Request, Run, intercept, take_rows

# Any scale that switches a pipeline's unconditional pass on. Its value reaches no result.
SWITCH_ON = 2.0


def prepare_options(request: Request, options: dict[str, Any]) -> int:
    """Refuses what we do not handle, and switches guidance on in `options`. Returns the number of prompts."""
    family = request.family
    for name, fine in family.refused.items():
        value = options.get(name)
        if value is not None and not (isinstance(value, int | float) and value in fine):
            raise ValueError(f"fg.guide does not handle {family.name}'s {name}: leave it out")
    options[family.scale] = SWITCH_ON

    prompt = options.get("prompt")
    given = options.get("prompt_embeds") if prompt is None else [prompt] if isinstance(prompt, str) else prompt
    count = 0 if given is None else len(given)
    if options.get("negative_prompt_embeds") is None:
        negative = options.get("negative_prompt")
        if negative is None and (schedule := schedule_of(request.omega)):
            negative = schedule.provenance.negative_prompt
        if negative is None and family.needs_negative:
            negative = ""
        if isinstance(negative, str):
            options["negative_prompt"] = negative if isinstance(prompt, str) else [negative] * count
    return count


def _fusable(scheduler: Any) -> bool:
    plain = not (scheduler.config.get("stochastic_sampling") or scheduler.config.get("invert_sigmas"))
    return type(scheduler).__name__ == "FlowMatchEulerDiscreteScheduler" and plain


class GuidedCall:
    def __init__(self, request: Request, pipe: Any, prompts: int) -> None:
        self.request, self.family, self.pipe, self.prompts = request, request.family, pipe, prompts
        self.run: Run | None = None
        self.velocities: list[Tensor] = []  # of this step: the conditional one, then the unconditional one
        self.cancel: dict[int, Callable[[], None]] = {}
        self.fusable = _fusable(pipe.scheduler)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        scheduler = self.pipe.scheduler
        own_step, stock_step = scheduler.__dict__.get("step"), scheduler.step
        scheduler.step = functools.wraps(stock_step)(functools.partial(self.step, stock_step))
        for model in denoisers(self.pipe):
            self.listen(model)
        try:
            yield
        finally:
            for cancel in self.cancel.values():
                cancel()
            del scheduler.step
            if own_step is not None:
                scheduler.step = own_step

    def listen(self, model: Any) -> None:
        self.cancel[id(model)] = intercept(model, self.denoise)

    def denoise(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip(self.family.batched, args, strict=False)) | kwargs
        if self.family.passes is Passes.SEPARATE:
            self.separate_pass(model, arguments)
        else:
            self.joint_pass(model, arguments)
        self.listen(model)
        # With no elements, the pipeline's own arithmetic on it costs next to nothing.
        return (torch.empty(len(arguments[self.family.batched[0]]), 2, 1, 0, 1, device="cpu"),)

    def evaluate(self, model: Any, arguments: Arguments) -> Tensor:
        velocity = self.family.velocity(model(**arguments)[0], model.config)
        self.request.report.rows += len(velocity)
        return velocity

    def keep_uncond(self, velocity: Tensor, rows: Tensor | None) -> None:
        self.velocities.append(velocity if rows is None else self.velocities[0].index_copy(0, rows, velocity))

    def separate_pass(self, model: Any, arguments: Arguments) -> None:
        run = self.run = self.run or Run(self.request, self.pipe, arguments, self.prompts)
        if not self.velocities:
            velocity = self.evaluate(model, arguments)
            self.velocities.append(velocity.clone() if run.guided else velocity)  # a CUDA graph reuses its output
        elif run.guided:
            chosen = arguments if run.rows is None else take_rows(self.family, arguments, run.rows)
            self.keep_uncond(self.evaluate(model, chosen), run.rows)

    def joint_pass(self, model: Any, arguments: Arguments) -> None:
        batch = len(arguments[self.family.batched[0]]) // 2
        halves = slice(0, batch), slice(batch, 2 * batch)
        cond, uncond = halves if self.family.passes is Passes.COND_FIRST else halves[::-1]
        run = self.run = self.run or Run(self.request, self.pipe, take_rows(self.family, arguments, cond), self.prompts)
        if run.rows is None:
            both = self.evaluate(model, arguments)
            self.velocities = [both[cond], both[uncond]]
        elif not run.guided:
            self.velocities = [self.evaluate(model, take_rows(self.family, arguments, cond))]
        else:
            chosen = torch.cat([torch.arange(cond.start, cond.stop, device=run.rows.device), run.rows + uncond.start])
            both = self.evaluate(model, take_rows(self.family, arguments, chosen))
            self.velocities = [both[:batch]]
            self.keep_uncond(both[batch:], run.rows)

    def step(self, stock_step: Any, _: Tensor, timestep: Any, sample: Tensor, *args: Any, **kwargs: Any) -> Any:
        run, velocities, scheduler = self.run, self.velocities, self.pipe.scheduler
        if run is None or len(velocities) != 1 + run.guided or velocities[0].shape != sample.shape:
            raise RuntimeError("the pipeline did not offer both passes: a callback may have switched its guidance off")
        v_cond, v_uncond, self.velocities = velocities[0], velocities[-1], []
        plain_call = not args and kwargs.get("per_token_timesteps") is None and kwargs.get("return_dict") is False
        if plain_call and self.fusable:
            result = (run.euler_step(sample, v_cond, v_uncond),)
            scheduler._step_index = (scheduler.begin_index or 0) + run.index + 1  # as its own step would leave it
        else:
            velocity = run.adjusted_velocity(sample, v_cond, v_uncond)
            # A multistep solver keeps what it is given, and an unguided velocity is still the denoiser's own buffer.
            result = stock_step(velocity if run.guided else velocity.clone(), timestep, sample, *args, **kwargs)
        run.index += 1
        return result
