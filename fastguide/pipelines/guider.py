"""Our guidance as a guider of diffusers' modular pipelines."""

from typing import Any

from diffusers.guiders import BaseGuidance
from diffusers.guiders.guider_utils import GuiderOutput
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastguide.pipelines.batches import NO_LATENTS, Pass, embed, leading, prompt_in
from fastguide.pipelines.identity import denoisers
from fastguide.pipelines.passes import Runner
from fastguide.pipelines.request import Refusal, make_request
from fastguide.pipelines.solver import make_stepper, position
from fastguide.pipelines.standins import StandIn
from fastguide.sampling.stepper import Stepper
from fastguide.sampling.weights import Omega
from fastguide.step.rules import GuidanceRule


class Guider(BaseGuidance):
    """`pipe.update_components(guider=fg.Guider(pipe, omega=schedule))`. `fg.guide` does this for the length of a block.

    A guider is told neither the latents nor the sigmas, so this one reads them from `pipe`, which must be its own.
    """

    _input_predictions = ["pred_cond", "pred_uncond"]  # noqa: RUF012

    def __init__(self, pipe: Any, *, omega: Omega, rule: GuidanceRule | None = None, record: bool = False) -> None:
        super().__init__()
        self.register_to_config()
        self.pipe, self.request = pipe, make_request(pipe, omega, rule, record)
        self.stepper: Stepper | None = None
        self.passes: list[Any] = []
        self.latents: Tensor | None = None
        self.replaced: dict[str, Any] = {}  # the denoiser, while a stand-in has its place in `pipe`

    def save_config(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a guider's config cannot hold a schedule: save it with schedule.save(folder)")

    @property
    def num_conditions(self) -> int:
        """Always two, since the pipeline asks this between calls to decide whether to encode a negative prompt."""
        return 2

    @property
    def is_conditional(self) -> bool:
        return bool(self._count_prepared == 1)

    def prepare_inputs(self, data: dict[str, Any]) -> list[Any]:
        if not any(isinstance(value, tuple) for value in data.values()):
            raise ValueError("the pipeline has no negative prompt to guide away from: pass negative_prompt")
        passes = [self._prepare_batch(data, i, name) for i, name in enumerate(self._input_predictions)]
        return self._needed(passes, getattr(passes[0], "hidden_states", None))

    def prepare_inputs_from_block_state(self, data: Any, input_fields: dict[str, Any]) -> list[Any]:
        names = enumerate(self._input_predictions)
        passes = [self._prepare_batch_from_block_state(input_fields, data, i, name) for i, name in names]
        return self._needed(passes, getattr(data, "latents", None))

    def _new_stepper(self, inputs: dict[str, Any]) -> Stepper:
        request, scheduler = self.request, self.pipe.scheduler
        batched = next(value for value in inputs.values() if isinstance(value, Tensor | list))
        try:
            omega = request.for_batch(
                tree_leaves(batched)[0].new_empty(len(batched), 0), None, lambda: embed(prompt_in(inputs))
            )
        except Refusal as refusal:
            raise refusal.of(type(self.pipe)) from None
        request.report.clear()
        self.runner = Runner(denoisers(self.pipe), request.report)
        return make_stepper(scheduler, position(scheduler, self._timestep) or 0, request, omega, request.record)

    def _needed(self, passes: list[Any], latents: Tensor | None) -> list[Any]:
        if self._step == 0 or self.stepper is None:
            self.stepper = self._new_stepper(passes[0].as_dict())
        self.step, self.latents = self.stepper.steps[self._step], latents
        self.passes = passes if self.step.guided or self.runner.cached else passes[:1]
        return self.passes

    def prepare_models(self, denoiser: Any) -> None:
        super().prepare_models(denoiser)
        if self.request.learned and self.latents is None:  # some blocks show them only to the denoiser
            self.replaced = {name: part for name, part in vars(self.pipe).items() if part is denoiser}
            vars(self.pipe).update(dict.fromkeys(self.replaced, StandIn(denoiser, __call__=self._denoise)))

    def _denoise(self, *args: Any, **kwargs: Any) -> Any:
        vars(self.pipe).update(self.replaced)
        call = Pass.of(next(iter(self.replaced.values())), args, kwargs)
        self.latents = call.latents  # type: ignore[assignment]
        return call.run()

    def cleanup_models(self, denoiser: Any) -> None:
        vars(self.pipe).update(self.replaced)
        self.replaced = {}
        if self.is_conditional:  # a CUDA graph writes its next output over this one
            self.passes[0].noise_pred = self.passes[0].noise_pred.clone()

    def __call__(self, data: list[Any]) -> GuiderOutput:
        step, report, cond, uncond = self.step, self.request.report, data[0].noise_pred, data[-1].noise_pred
        x = leading(self.latents, cond) if self.request.learned else cond
        if x is None:
            raise Refusal(NO_LATENTS).of(type(self.pipe))
        guided = step.combine(x, cond, uncond)
        report.rows += len(cond) * len(data)
        if self.request.record:
            report.times.append(step.s)
            report.weights.append(step.stepper.weights[step.index])
        return GuiderOutput(pred=guided, pred_cond=cond, pred_uncond=uncond)
