"""ComfyUI's guider, called at a step's weight. It still does its own CFG, so that other nodes' CFG functions apply."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastguide.hosts.comfyui import learned
from fastguide.sampling.guidance import Guidance
from fastguide.sampling.step import Step

Options = dict[str, Any]  # ComfyUI's model_options
BEFORE_CFG, CFG, AFTER_CFG = "sampler_pre_cfg_function", "sampler_cfg_function", "sampler_post_cfg_function"
BOTH_PASSES = "disable_cfg1_optimization"
_STAND_IN_SCALE = 2.0


class Denoised(NamedTuple):
    guided: Tensor
    cond: Tensor
    uncond: Tensor


def after_cfg(functions: list[Callable[..., Tensor]], arguments: dict[str, Any], x: Tensor, of: Denoised) -> Tensor:
    """Calls post-CFG functions with these outputs among their `arguments`."""
    guided = of.guided
    for function in functions:
        outputs = {"input": x, "denoised": guided, "cond_denoised": of.cond, "uncond_denoised": of.uncond}
        guided = function(arguments | outputs)
    return guided


class Denoiser:
    """For one run. `interrupted` raises if the user has asked to stop."""

    def __init__(self, guider: Any, options: Options, both_passes: bool, interrupted: Callable[[], None]) -> None:
        """`options` are the run's, before its sampler adds to them. With `both_passes` a schedule skips none."""
        self.guider, self.options, self.interrupted = guider, dict(options), interrupted
        self.both_passes = both_passes or bool(options.get(BOTH_PASSES))
        self.own_functions = list(options.get(AFTER_CFG, ()))
        self.plain = type(guider).predict_noise.__qualname__ == "CFGGuider.predict_noise"
        self.has_negative = guider.conds.get("negative") is not None
        self.arguments: dict[str, Any] = {}  # that post-CFG functions got last, without the latents
        self.passes = self.latest_passes = 0

    @property
    def own_weight(self) -> float:
        return float(self.guider.cfg - 1) if self.has_negative else 0.0

    @property
    def exploding(self) -> bool:
        """Whether noise is added to the whole picture, where a flow fades the picture out."""
        sampling, half = self.guider.inner_model.model_sampling, torch.tensor(0.5)
        noised, from_picture = (sampling.noise_scaling(half, torch.tensor([n]), torch.ones(1)) for n in (1.0, 0.0))
        return bool(from_picture == 1 and noised != 1)

    @property
    def dtype(self) -> torch.dtype:
        model = self.guider.inner_model
        return model.manual_cast_dtype or model.get_dtype()

    def company(self) -> list[str]:
        """The names of what other nodes have put in place of plain CFG, or around it."""
        functions = [*self.options.get(BEFORE_CFG, ()), self.options.get(CFG), *self.own_functions]
        functions += [self.options.get("context_handler"), None if self.plain else type(self.guider)]
        return [getattr(each, "__qualname__", type(each).__name__) for each in functions if each is not None]

    def bound(self, guidance: Guidance, x: Tensor) -> Guidance:
        """`guidance` for this run's prompt. What cannot be guided as in diffusers is refused."""
        if not (self.plain and self.has_negative):
            raise ValueError(
                f"Fastguide Guidance needs plain CFG between a positive and a negative prompt, which "
                f"{type(self.guider).__name__} does not do: use KSampler or CFGGuider"
            )
        if guidance.learned:
            learned.check_latents(guidance.omega, x, self.exploding)
        return guidance.for_batch(x, lambda: learned.embedding(guidance.omega, self.guider.conds["positive"], x))

    def samplers_functions(self, options: Options) -> list[Callable[..., Tensor]]:
        """The post-CFG functions through which a CFG++ sampler reads the unconditional output."""
        return list(options.get(AFTER_CFG, ()))[len(self.own_functions) :]

    def __call__(self, step: Step | None, x: Tensor, sigma: Tensor, options: Options, seed: int | None) -> Denoised:
        """Without a `step`, the guider's own scale stands. The sampler's functions are left for the caller to call."""
        self.interrupted()
        guider, stock_scale, seen = self.guider, self.guider.cfg, {}

        def combine(arguments: dict[str, Any]) -> list[Tensor]:
            """A scale is one number, set before the passes. At this one, an output exists that gives any result."""
            cond, uncond, *others = arguments["conds_out"]
            if step is None or arguments["cond_scale"] is not _STAND_IN_SCALE:  # overridden, if only by another 2
                return [cond, uncond, *others]
            seen["uncond"] = uncond
            return [cond, 2 * cond - step.combine(x, cond, uncond), *others]

        def note(arguments: dict[str, Any]) -> Tensor:
            seen["cond"] = arguments["cond_denoised"]
            seen.setdefault("uncond", arguments["uncond_denoised"])
            self.arguments = {name: value for name, value in arguments.items() if not isinstance(value, Tensor)}
            return arguments["denoised"]

        ours = options | {AFTER_CFG: [*self.own_functions, note]}
        try:
            if step is not None:
                if self.both_passes or self.samplers_functions(options):
                    ours[BOTH_PASSES] = True
                if isinstance(step.omega, float) and not (step.guided and step.guidance.rule):
                    guider.cfg = 1 + step.omega
                else:
                    guider.cfg, ours[BEFORE_CFG] = _STAND_IN_SCALE, [*options.get(BEFORE_CFG, ()), combine]
            guided = guider(x, sigma, model_options=ours, seed=seed)
        finally:
            guider.cfg = stock_scale
        self.latest_passes = 1 + (self.arguments.get("uncond") is not None) if self.plain else len(guider.conds)
        self.passes += self.latest_passes
        return Denoised(guided, seen.get("cond", guided), seen.get("uncond", guided))
