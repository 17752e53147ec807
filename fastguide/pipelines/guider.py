"""Our guidance as a guider of diffusers' modular pipelines."""

from typing import Any

from diffusers.guiders import BaseGuidance
from diffusers.guiders.guider_utils import GuiderOutput
from torch import Tensor

from fastguide.pipelines.families import Arguments
from fastguide.pipelines.run import Request, Run, intercept, make_request
from fastguide.step.calls import Weight
from fastguide.step.rules import GuidanceRule


class Guider(BaseGuidance):
    """`pipe.update_components(guider=fg.Guider(pipe, omega=schedule))`. `fg.guide` does this for the length of a block.

    A guider is told neither the latents nor the sigmas, so this one reads them from `pipe` and its denoiser.
    """

    _input_predictions = ["pred_cond", "pred_uncond"]  # noqa: RUF012

    def __init__(self, pipe: Any, *, omega: Weight, rule: GuidanceRule | None = None, record: bool = False) -> None:
        super().__init__()
        self.register_to_config()
        self.pipe, self.request = pipe, make_request(pipe, omega, rule, record)
        self.run: Run | None = None
        self.passes: list[Any] = []
        self.arguments: Arguments = {}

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
        self.passes = [self._prepare_batch(data, i, name) for i, name in enumerate(self._input_predictions)]
        return self.passes

    def prepare_inputs_from_block_state(self, data: Any, input_fields: dict[str, Any]) -> list[Any]:
        self.passes = [
            self._prepare_batch_from_block_state(input_fields, data, i, name)
            for i, name in enumerate(self._input_predictions)
        ]
        return self.passes

    def prepare_models(self, denoiser: Any) -> None:
        super().prepare_models(denoiser)
        intercept(denoiser, self._denoise)

    def _denoise(self, denoiser: Any, args: tuple[Any, ...], arguments: Arguments) -> Any:
        request: Request = self.request
        if self.is_conditional:
            if self._step == 0 or self.run is None:
                self.run = Run(request, self.pipe, arguments, None)
            self.run.index, self.arguments = self._step, arguments
            if not self.run.guided:
                self.passes.pop()  # the pipeline is looping over this list, and so ends after this pass
        output = denoiser(*args, **arguments)[0]
        request.report.rows += len(output)
        return (output.clone() if isinstance(output, Tensor) else output,)  # a CUDA graph reuses its output

    def __call__(self, data: list[Any]) -> GuiderOutput:
        assert self.run is not None
        family, v_cond, v_uncond = self.request.family, data[0].noise_pred, data[-1].noise_pred
        x = family.latents(self.arguments[family.batched[0]])
        return GuiderOutput(pred=self.run.velocity(x, v_cond, v_uncond), pred_cond=v_cond, pred_uncond=v_uncond)
