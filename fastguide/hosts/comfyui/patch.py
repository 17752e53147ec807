"""What our nodes put on a model: one wrapper around its sampler, which holds the settings of both."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fastguide.hosts.comfyui.denoiser import Denoiser
from fastguide.hosts.comfyui.run import Run
from fastguide.hosts.comfyui.speed import Speed
from fastguide.hosts.standins import stand_in
from fastguide.sampling.guidance import Guidance

HOOK, KEY = "sampler_sample", "fastguide"  # ComfyUI's WrappersMP.SAMPLER_SAMPLE, and our name among its wrappers
_STEP_CACHE = re.compile(r"(easy|lazy|tea|mag|block|taylor|fb)_?cache", re.IGNORECASE)


@dataclass(frozen=True)
class Patch:
    """All that a run changes lives in objects of that run, so an interrupted one leaves nothing behind."""

    say: Callable[[str], None]
    guidance: Guidance | None = None
    speed: Speed | None = None

    def check(self, model: Any) -> bool:
        """Whether another step cache is on the model. That counts its calls, so we may then skip none."""
        options = model.model_options.get("transformer_options", {})
        names = [
            *(name for name, value in options.items() if value),
            *(k for keys in model.wrappers.values() for k in keys),
        ]
        if not (cache := next(filter(None, (_STEP_CACHE.search(str(name)) for name in names)), None)):
            return False
        if self.speed is not None:
            raise ValueError(f"Fastguide Speed and {cache[0]} both skip steps, and would undo each other: remove one")
        self.say(f"Another step cache, {cache[0]}, is on this model, so Fastguide Guidance skips no pass.")
        return True

    def __call__(
        self,
        executor: Any,
        guider: Any,
        sigmas: Tensor,
        extra_args: dict[str, Any],
        callback: Any,
        noise: Tensor,
        *rest: Any,
        **named: Any,
    ) -> Any:
        cached = self.check(guider.model_patcher)
        if len(sigmas) < 2:
            return executor(guider, sigmas, extra_args, callback, noise, *rest, **named)
        denoiser = Denoiser(guider, extra_args["model_options"], cached)
        planner = self.speed.planner(guider.model_patcher) if self.speed else None
        run = Run(denoiser, self.guidance, planner, executor.class_obj, sigmas, extra_args, noise)
        sampled = stand_in(guider, __call__=run.answer)
        result = executor(sampled, sigmas, extra_args, callback, noise, *rest, **named)
        outcome = run.end(self.say)
        if self.speed and planner:
            outcome += self.speed.keep(guider.model_patcher, planner)
        self.say(" ".join(outcome))
        return result


def patched(model: Any, say: Callable[[str], None], **settings: Any) -> Any:
    """A clone of the `ModelPatcher`, whose `Patch` has these settings beside those of an earlier node of ours."""
    clone = model.clone()
    earlier = next(iter(clone.get_wrappers(HOOK, KEY)), Patch(say))
    patch = replace(earlier, **settings, say=earlier.say if earlier.speed and "speed" not in settings else say)
    patch.check(clone)
    clone.remove_wrappers_with_key(HOOK, KEY)
    clone.add_wrapper_with_key(HOOK, KEY, patch)
    return clone
