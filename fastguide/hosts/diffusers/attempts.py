"""Runs one call of a pipeline, and starts it again in the rare case that its layout was guessed wrong."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fastguide.hosts.diffusers.call import GuidedCall
from fastguide.hosts.diffusers.identity import denoisers
from fastguide.hosts.diffusers.options import NO_ENCODER, Scale, call_names, count_prompts
from fastguide.hosts.diffusers.passes import Layout, Restart
from fastguide.hosts.diffusers.request import Refusal, Request
from fastguide.hosts.diffusers.swapping import substituting

ATTEMPTS = 5  # one for each part of a layout that can be guessed wrong, and one more
_layouts: WeakKeyDictionary[type, Layout] = WeakKeyDictionary()  # of the classes that the usual guess does not fit


def run_call(pipe: Any, stock: Any, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (positional, names), layout = call_names(stock), _layouts.get(stock, Layout())
    given = dict(**dict(zip(positional, args, strict=False)), **kwargs)
    rewind, catch_up = _random_state(given) if request.changes or request.report.planner else tuple, None
    for _ in range(ATTEMPTS):
        options = {name: list(value) if type(value) is list else value for name, value in given.items()}
        scale = Scale(request.guidance, pipe, names, options)
        call = GuidedCall(request, pipe, scale, count_prompts(options), layout, catch_up)
        leading = [options.pop(name) for name in positional[: len(args)]]
        try:
            with substituting(pipe, call.stand_in):
                result = stock.__call__(pipe, *leading, *args[len(leading) :], **options)
            call.end()
            return result
        except Refusal as refusal:
            raise refusal.of(stock) from None
        except (TypeError, AttributeError) as error:
            if scale.cannot_encode and not call.started and "NoneType" in str(error):
                raise ValueError(NO_ENCODER) from error
            raise
        except Restart as restart:
            layout = restart.layout
        finally:
            call.release()
            request.report.show(call.report)
        _layouts[stock] = Layout(False if layout.batched_cfg is False else None, layout.cond, layout.sign)
        catch_up = _random_state(given)
        rewind()
        for model in denoisers(pipe):
            if getattr(model, "is_cache_enabled", False):
                model._reset_stateful_cache()
    raise Refusal("its first step differs each time that it runs").of(stock)


def _random_state(options: dict[str, Any]) -> Callable[[], Any]:
    """A function that puts the call's generators back where they are now.

    Without one of its own a call draws from the process's, as other requests do. So a call that starts again goes back
    only to draw its noise, and then catches up with them.
    """
    given = options.get("generator") or torch.default_generator
    generators = given if isinstance(given, list) else [given]
    states: list[tuple[Any, Any]] = [(generator.set_state, generator.get_state()) for generator in generators]
    if given is torch.default_generator and (device := torch.accelerator.current_accelerator(check_available=True)):
        module = torch.get_device_module(device)
        if getattr(module, "is_initialized", lambda: True)():
            states.append((module.set_rng_state, module.get_rng_state()))
    return lambda: [restore(state) for restore, state in states]
