"""Recognising another node's step cache on a model, by the names that it leaves there."""

import re
from typing import Any

_STEP_CACHE = re.compile(r"(easy|lazy|forecast|tea|mag|block|taylor|fb)_?cache", re.IGNORECASE)


def step_cache_on(patcher: Any) -> str | None:
    """The name of one on this `ModelPatcher`."""
    options = patcher.model_options
    wrapper = options.get("model_function_wrapper")
    names = [
        *(key for keys in patcher.wrappers.values() for key in keys),
        *(key for key, value in options.get("transformer_options", {}).items() if value is not False),
        getattr(wrapper, "__qualname__", type(wrapper).__name__),
    ]
    return next((found[0] for name in names if (found := _STEP_CACHE.search(str(name)))), None)
