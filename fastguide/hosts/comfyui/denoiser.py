"""ComfyUI's guider, called at a step's weight. It still does its own CFG, so that other nodes' CFG functions apply."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastguide.hosts.diffusers.model_call import embed, masked
from fastguide.sampling.guidance import Guidance
from fastguide.sampling.step import Step

BEFORE_CFG, AFTER_CFG = "sampler_pre_cfg_function", "sampler_post_cfg_function"


class Denoised(NamedTuple):
    guided: Tensor
    cond: Tensor
    uncond: Tensor | None  # if that pass ran


def _active(window: tuple[float, float], sigma: float) -> bool:
    return window[0] >= sigma >= window[1]


class Denoiser:
    def __init__(self, guider: Any, model_options: dict[str, Any], runs_all: bool) -> None:
        """`model_options` are the run's, before its sampler adds to them. With `runs_all` no pass is skipped."""
        self.guider, self.runs_all, self.own_functions = guider, runs_all, len(model_options.get(AFTER_CFG, ()))
        plain = type(guider).predict_noise.__qualname__ == "CFGGuider.predict_noise"
        self.has_cfg = plain and guider.conds.get("negative") is not None
        self.rows = 0

    @property
    def own_weight(self) -> float:
        return self.guider.cfg - 1.0 if self.has_cfg else 0.0

    @property
    def exploding(self) -> bool:
        """Whether noise is added to the whole picture, where a flow fades the picture out."""
        half, zero, one = torch.tensor([[0.5], [0.0], [1.0]])
        return bool(self.guider.inner_model.model_sampling.noise_scaling(half[0], zero, one) > 0.75)

    @property
    def dtype(self) -> torch.dtype:
        model = self.guider.inner_model
        return model.manual_cast_dtype or model.get_dtype()  # type: ignore[no-any-return]

    def conditioning_at(self, sigmas: list[float]) -> list[list[bool]]:
        """For each sigma: which of the prompts and ControlNets, that may start or stop in mid-run, are on."""
        windows = []
        for cond in (cond for conds in self.guider.conds.values() for cond in conds or ()):
            windows.append((cond.get("timestep_start", torch.inf), cond.get("timestep_end", 0.0)))
            control = cond.get("control")
            while control is not None:
                windows.append(getattr(control, "timestep_range", None) or (torch.inf, 0.0))
                control = getattr(control, "previous_controlnet", None)
        numbers = [(float(start), float(stop)) for start, stop in windows]
        return [[_active(window, sigma) for window in numbers] for sigma in sigmas]

    def bound(self, guidance: Guidance, x: Tensor) -> Guidance:
        """`guidance` for this run's prompt. What cannot be guided as in diffusers is refused."""
        if not self.has_cfg:
            raise ValueError(
                f"Fastguide Guidance needs one positive and one negative prompt, which {type(self.guider).__name__} "
                "does not combine by CFG: use KSampler or CFGGuider"
            )
        return guidance.for_batch(x, lambda: self._embedding(guidance.omega, x))

    def _embedding(self, schedule: Any, x: Tensor) -> Tensor:
        (prompt, *others), trained = self.guider.conds["positive"], schedule.provenance.latent_shape
        if self.exploding or (trained and trained[0] != x.shape[1]):
            raise ValueError("this learned schedule was trained for a flow model with other latents than this one's")
        if any(other.get("cross_attn") is not prompt.get("cross_attn") for other in others):
            raise ValueError("a learned schedule takes one positive prompt, and this conditioning combines several")
        found = [prompt.get("pooled_output")]
        if (tokens := prompt.get("cross_attn")) is not None and found[0] is None:
            found = [embed(masked(tokens, prompt.get("attention_mask")))]
        if (embedding := found[0]) is None or embedding.shape[-1] != schedule.embedding_dim:
            raise ValueError(
                f"this learned schedule was trained on prompt embeddings of width {schedule.embedding_dim}, which this "
                "model's text encoder does not give"
            )
        return embedding.float().to(x.device)[torch.arange(len(x)) % len(embedding)]  # type: ignore[no-any-return]

    def samplers_functions(self, model_options: dict[str, Any]) -> list[Any]:
        """Those through which a CFG++ sampler reads the unconditional output."""
        return list(model_options.get(AFTER_CFG, ()))[self.own_functions :]

    def __call__(
        self, step: Step | None, x: Tensor, sigma: Tensor, model_options: dict[str, Any], seed: int | None
    ) -> Denoised:
        """Without a `step`, the guider's own scale stands. The sampler's functions are left for the caller to call."""
        guider, seen, stock_scale = self.guider, {}, self.guider.cfg
        options = model_options | {AFTER_CFG: list(model_options.get(AFTER_CFG, ()))[: self.own_functions]}
        options |= {"disable_cfg1_optimization": True} if self.runs_all and step else {}
        by_scale = step is None or not step.guided or (isinstance(step.omega, float) and step.guidance.rule is None)

        def before_cfg(args: dict[str, Any]) -> list[Tensor]:
            cond, uncond, *others = args["conds_out"]
            seen.update(cond=cond, uncond=None if args["conds"][1] is None else uncond)
            # A scale is one number for the whole batch. At the scale 2, this output gives any guided prediction.
            return [cond, uncond if by_scale or step is None else 2 * cond - step.combine(x, cond, uncond), *others]

        if self.has_cfg:
            options[BEFORE_CFG] = [*options.get(BEFORE_CFG, ()), before_cfg]
        try:
            if step is not None:
                guider.cfg = 1 + step.omega if by_scale else 2.0  # type: ignore[operator]
            guided = guider(x, sigma, model_options=options, seed=seed)
        finally:
            guider.cfg = stock_scale
        self.rows += len(x) * (1 + (seen.get("uncond") is not None))
        return Denoised(guided, seen.get("cond", guided), seen.get("uncond"))
