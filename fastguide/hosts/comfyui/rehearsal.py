"""What a ComfyUI sampler is going to ask of its model, from dry runs that reach neither the model nor the guider."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastguide.hosts.comfyui.cfg_pp import leans_of
from fastguide.hosts.comfyui.denoiser import AFTER_CFG, BOTH_PASSES, Denoised, Denoiser, after_cfg
from fastguide.hosts.sampler_calls import Calls, Rehearsal, calls_of, rehearsal
from fastguide.plans.course import Array, Unplannable
from fastguide.plans.dry_run import linear_part
from fastguide.plans.planner import Planner
from fastguide.sampling.grid import Grid


def rehearse(
    sampler: Any, denoiser: Denoiser, guided: bool, sigmas: Tensor, grid: Grid, ndim: int, planner: Planner
) -> tuple[Calls, Array]:
    """Its calls, and their `leans`, which are zero but for the CFG++ samplers."""
    if not hasattr(sampler, "sampler_function"):
        raise Unplannable(f"its sampler, a {type(sampler).__name__}, has no function to rehearse")
    real, reads_uncond = denoiser.guider, False
    base = SimpleNamespace(model_sampling=real.inner_model.model_sampling)
    guider = SimpleNamespace(inner_model=base, model_patcher=real.model_patcher, cfg=real.cfg)
    model = SimpleNamespace(inner_model=guider, sigmas=sigmas.to("cpu", copy=True))
    options = {"extra_args": {"model_options": {}, "seed": 0}, "callback": None, "disable": True}

    def rehearsed(with_uncond: bool) -> Rehearsal:
        def tell(x: Tensor, denoised: Tensor, extra: dict[str, Any]) -> Tensor:
            nonlocal reads_uncond
            asked = extra.get("model_options", {})
            if not (functions := asked.get(AFTER_CFG)):
                return denoised
            reads_uncond = True
            ran = denoiser.has_negative and (guided or denoiser.both_passes or asked.get(BOTH_PASSES))
            outputs = Denoised(denoised, denoised, denoised if with_uncond else torch.zeros_like(x))
            return after_cfg(functions, {"uncond": [] if ran else None}, x, outputs)

        return rehearsal(sampler.sampler_function, model, sigmas, options | sampler.extra_options, tell)

    def weights(run: Rehearsal) -> Array:
        """[N, N]: of each call's denoised latents, in the state after each call."""
        return linear_part(lambda first, unit: run(first, lambda x, _: unit(x)), count, ndim).solver[1:, 1:]

    count = len((calls := calls_of(rehearsed(True), grid, ndim, planner)).forms)
    if not reads_uncond:
        return calls, np.zeros((count, count))
    if count >= len(sigmas):  # whose stages all but cancel, so that forecasts of them missed by 16% and more
        raise Unplannable("its sampler is a CFG++ one that calls the model more than once a step")
    return calls, leans_of(weights(rehearsed(True)), weights(rehearsed(False)))
