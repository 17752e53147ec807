"""The arguments of a pipeline's call: switching its unconditional pass on, and what its callbacks see of the scale."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastguide.hosts.diffusers.caches import calls_per_step, mixes_samples
from fastguide.hosts.diffusers.identity import denoisers
from fastguide.hosts.diffusers.model_call import parameter_names
from fastguide.hosts.standins import stand_in
from fastguide.sampling.guidance import Guidance

# The first of these that a call takes is its scale. Beside `true_cfg_scale`, `guidance_scale` is a model's input.
SCALES = ("true_cfg_scale", "guidance_scale", "cfg_scale")
NO_ENCODER = (
    "guidance needs a negative prompt, and the pipeline has no text encoder to encode one: pass "
    "negative_prompt_embeds, with its pooled embedding or mask if the pipeline takes one"
)
ON = 2.0  # switches the unconditional pass on where omega is not one scale above 1. It reaches no result.


@functools.cache
def call_names(stock: type) -> tuple[list[str], set[str]]:
    """A call's positional names and all its names, with those that a subclass hands on as *args and **kwargs."""
    positional: list[str] = []
    names: set[str] = set()
    more_positional = True
    for call in (vars(base)["__call__"] for base in stock.__mro__ if "__call__" in vars(base)):
        parameters = inspect.signature(call).parameters
        kinds = {parameter.kind for parameter in parameters.values()}
        positional += [name for name in parameter_names(call) if more_positional and name not in positional]
        more_positional &= inspect.Parameter.VAR_POSITIONAL in kinds
        names |= set(parameters)
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            break
    return positional, names


def count_prompts(options: dict[str, Any]) -> int | None:
    given = options.get("prompt_embeds") if options.get("prompt") is None else options["prompt"]
    return 1 if isinstance(given, str) else len(given) if isinstance(given, list | tuple | Tensor) else None


class Scale:
    """The pipeline's own scale during one call, which `options` is changed to set."""

    def __init__(self, guidance: Guidance, pipe: Any, names: set[str], options: dict[str, Any]) -> None:
        self.pipe, self.name = pipe, next((name for name in SCALES if name in names), None)
        self.held: Any = None  # what the pipeline keeps as its scale, unless a callback changes that
        self.offset = 1.0  # scale - omega, which is 0 in Z-Image and Cosmos
        self.latest: Tensor | float = 0.0  # the weight of the step just taken
        self.shown = self.touched = False
        self.cannot_encode = False  # whether the call may need a negative prompt that it has no text encoder for
        self.off = False  # whether the pipeline runs no unconditional pass, since omega is 0
        if guidance.omega is None or self.name is None or self._is_embedded():
            return
        self.off = guidance.constant == 0 and not self._needs_both(options)
        if "guidance_scale_2" in options:  # Wan 2.2's, for its second transformer
            options["guidance_scale_2"] = None
        if self.off:
            options[self.name] = 0.0 if self._guides_at_one() else 1.0
            return
        options[self.name] = 1 + guidance.constant if guidance.constant and guidance.constant > 0 else ON
        if all(value is None for name, value in options.items() if name.startswith("negative_prompt_embeds")):
            _supply_negative(guidance, names, options)
            self.cannot_encode = pipe.__dict__.get("text_encoder", pipe) is None
        if callback := options.get("callback_on_step_end"):
            self.shown = True
            options["callback_on_step_end"] = stand_in(callback, __call__=functools.partial(self._show, callback))

    def _is_embedded(self) -> bool:
        """Whether the scale is an input of a distilled model, and so not ours to set."""
        configs = (getattr(model, "config", {}) for model in denoisers(self.pipe))
        embeds = any(config.get("guidance_embeds") or config.get("time_cond_proj_dim") for config in configs)
        return self.name == "guidance_scale" and embeds

    def _needs_both(self, options: dict[str, Any]) -> bool:
        """Whether a model, or embeddings that were prepared for CFG, count on the doubled batch."""
        prepared = (options.get("ip_adapter_image_embeds") or ()) if options.get(self.name or "", ON) > 1 else ()
        if self.name == "guidance_scale" and any(len(embeds) % 2 == 0 for embeds in prepared):
            return True
        return any(calls_per_step(model) == 2 or mixes_samples(model) for model in denoisers(self.pipe))

    def _guides_at_one(self) -> bool:
        if self.name != "guidance_scale":
            return False
        self.pipe._guidance_scale = 1.0  # which each call sets anew
        return bool(getattr(self.pipe, "do_classifier_free_guidance", False))

    def _current(self) -> Any:
        return self.pipe.__dict__.get("_guidance_scale") if self.name == "guidance_scale" else None

    def hold(self) -> None:
        self.held = self._current()

    def observe(self, weight: float) -> None:
        """Learns how the pipeline counts from the weight that it was about to use."""
        if isinstance(self.held, float) and not self.changed:
            self.offset = float(abs(self.held - weight) > 0.5)

    @property
    def changed(self) -> bool:
        return self.touched or not _same(self._current(), self.held)

    def _show(self, callback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a callback with the scale that the step really had as `pipe.guidance_scale`."""
        if self.held is None or self.changed:
            return callback(*args, **kwargs)
        weight = self.latest.mean() if isinstance(self.latest, Tensor) else self.latest
        self.pipe._guidance_scale = shown = weight + self.offset
        result = callback(*args, **kwargs)
        self.touched = not _same(self._current(), shown)
        if not self.touched:
            self.pipe._guidance_scale = self.held
        return result


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, int | float) and isinstance(b, int | float) and a == b)


def _supply_negative(guidance: Guidance, names: set[str], options: dict[str, Any]) -> None:
    negative = options.get("negative_prompt")
    if negative is None and guidance.schedule is not None:  # the one that it was trained with
        negative = guidance.schedule.provenance.negative_prompt
    if negative is None and "true_cfg_scale" in names:  # these guide only when they are given one
        negative = ""
    if isinstance(negative, str) and "negative_prompt" in names:
        count = None if isinstance(options.get("prompt"), str) else count_prompts(options)
        options["negative_prompt"] = [negative] * count if count else negative
