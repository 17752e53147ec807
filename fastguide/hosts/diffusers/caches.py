"""What in a model counts its calls or relies on its batch, so that none of its passes may be left out."""

from typing import Any

from torch import nn


def is_cached(model: Any) -> bool:
    """By cache-dit, TeaCache or any of diffusers' stateful hooks."""
    if any(getattr(model, flag, False) for flag in ("is_cache_enabled", "_is_cached", "enable_teacache")):
        return True
    registries = (
        (part.__dict__.get("_diffusers_hook") for part in model.modules()) if isinstance(model, nn.Module) else ()
    )
    return any(hook._is_stateful for registry in registries if registry for hook in registry.hooks.values())


def mixes_samples(model: Any) -> bool:
    """Whether it may relate the samples of a batch, as attention processors for cross-frame or shared attention do.

    Only the processors that come with diffusers' models are known not to.
    """
    processors = (getattr(part, "processor", None) for part in model.modules()) if isinstance(model, nn.Module) else ()
    return any(not type(each).__module__.startswith("diffusers.models.") for each in processors if each is not None)


def calls_per_step(model: Any) -> int | None:
    """How many cache-dit expects, if it is on. It tells the two passes apart by counting."""
    if not getattr(model, "_is_cached", False):
        return None
    return 2 if model._context_kwargs["cache_config"].enable_separate_cfg else 1
