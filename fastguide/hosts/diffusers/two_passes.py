"""The guider that a modular pipeline sees while we guide it, which makes its loop a classic one with two passes."""

import functools
from typing import Any

from diffusers.guiders import ClassifierFreeGuidance

from fastguide.hosts.diffusers.options import ON


class TwoPasses(ClassifierFreeGuidance):
    def __init__(self) -> None:
        super().__init__(guidance_scale=ON)

    def _is_cfg_enabled(self) -> bool:
        """Always, since the pipeline also asks between calls, to decide whether to encode a negative prompt."""
        return True

    def prepare_inputs(self, data: dict[str, Any]) -> list[Any]:
        if not any(isinstance(value, tuple) for value in data.values()):
            raise ValueError("the pipeline has no negative prompt to guide away from: pass negative_prompt")
        return super().prepare_inputs(data)


two_passes = functools.cache(TwoPasses)  # diffusers logs a warning for each guider that is made
