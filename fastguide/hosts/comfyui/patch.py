"""What our nodes put on a model: one wrapper around its sampling, which holds the settings of both."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fastguide.hosts.comfyui.caches import step_cache_on
from fastguide.hosts.comfyui.denoiser import Denoiser
from fastguide.hosts.comfyui.outcome import Outcome
from fastguide.hosts.comfyui.run import Run
from fastguide.hosts.comfyui.speed import Speed
from fastguide.hosts.standins import stand_in
from fastguide.plans.planner import Planner
from fastguide.sampling.guidance import Guidance

OUTER_SAMPLE, SAMPLER_SAMPLE = "outer_sample", "sampler_sample"  # of ComfyUI's WrappersMP
KEY = "fastguide"  # our name among its wrappers


@dataclass(frozen=True)
class Patch:
    """All that a run changes lives in objects of that run, so an interrupted one leaves nothing behind."""

    say: Callable[[str], None]
    interrupted: Callable[[], None]  # raises if the user has asked to stop
    guidance: Guidance | None = None
    speed: Speed | None = None

    def check(self, patcher: Any) -> None:
        if (cache := step_cache_on(patcher)) and self.speed:
            raise ValueError(f"Fastguide Speed and {cache} both skip steps, and would undo each other: remove one")
        if cache:
            self.say(f"Another step cache, {cache}, is on this model, so Fastguide Guidance skips no pass.")

    def __call__(self, executor: Any, *arguments: Any, **named: Any) -> Any:
        guider, outcome = executor.class_obj, Outcome()
        self.check(patcher := guider.model_patcher)
        planner = self.speed.planner(patcher, outcome.remark) if self.speed and self.speed.speed > 1 else None
        known = planner and planner.calibration.recordings
        # Added now, to the run's own options, it comes after other nodes' wrappers, which may sample piece by piece.
        wrappers = guider.model_options["transformer_options"].setdefault("wrappers", {}).setdefault(SAMPLER_SAMPLE, {})
        wrappers[KEY] = [functools.partial(self._sample, planner, outcome)]
        result = executor(*arguments, **named)
        if self.speed and planner and planner.calibration.recordings != known:
            outcome.learned = True
            try:
                self.speed.keep(planner)
            except OSError as error:
                outcome.remark(f"the plan could not be saved, and lasts only until a restart: {error}")
        self.say(str(outcome))
        return result

    def _sample(
        self,
        planner: Planner | None,
        outcome: Outcome,
        executor: Any,
        guider: Any,
        sigmas: Tensor,
        extra_args: dict[str, Any],
        callback: Any,
        noise: Tensor,
        latent_image: Tensor | None = None,
        denoise_mask: Tensor | None = None,
        *others: Any,
        **named: Any,
    ) -> Any:
        latents = noise, latent_image, denoise_mask
        if len(sigmas) < 2:
            return executor(guider, sigmas, extra_args, callback, *latents, *others, **named)
        cached = step_cache_on(guider.model_patcher) is not None  # which expects the same passes at every step
        denoiser = Denoiser(guider, extra_args["model_options"], cached, self.interrupted)
        run = Run(denoiser, self.guidance, sigmas, noise)
        if planner is not None:
            run.plan(planner, executor.class_obj)
        if run.learns:
            self.say("Learning from this run. It gives the stock result, and takes up to half as long again.")
        if (forecasts := run.forecasts) and callback is not None:
            callback = run.previewing(callback, denoise_mask)
        result = executor(
            stand_in(guider, __call__=run.answer), sigmas, extra_args, callback, *latents, *others, **named
        )
        run.end()
        outcome.passes += denoiser.passes
        outcome.stock_passes += run.stock_passes
        outcome.error = max(run.report.error, outcome.error or 0.0) if forecasts else outcome.error
        return result


def patched(model: Any, patch: Patch) -> Any:
    """A clone of the `ModelPatcher` with `patch`, and with the settings that it lacks from an earlier node of ours."""
    clone = model.clone()
    for earlier in clone.get_wrappers(OUTER_SAMPLE, KEY):
        speaker = earlier if earlier.speed and not patch.speed else patch  # Speed's node, if there is one
        patch = replace(speaker, guidance=patch.guidance or earlier.guidance, speed=patch.speed or earlier.speed)
    patch.check(clone)
    clone.remove_wrappers_with_key(OUTER_SAMPLE, KEY)
    clone.add_wrapper_with_key(OUTER_SAMPLE, KEY, patch)
    return clone
