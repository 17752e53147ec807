"""`with fg.guide(pipe, omega=...)`."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from fastguide.pipelines.call import GuidedCall, prepare_options
from fastguide.pipelines.run import Report, Request, make_request, subclass_calling
from fastguide.step.calls import Weight
from fastguide.step.rules import GuidanceRule


@contextlib.contextmanager
def guide(pipe: Any, *, omega: Weight, rule: GuidanceRule | None = None, record: bool = False) -> Iterator[Report]:
    """Guides every call of a diffusers pipeline inside the block, in place of the scale that the call passes.

    Args:
        pipe: An SD3, Flux, Qwen-Image, Z-Image, Sana or Wan pipeline, classic or modular.
        omega: A number, a tensor with a weight for each prompt, or any schedule. It is diffusers' scale minus 1.
        rule: `Rescale`, `ZeroStar` or `APG`, in place of the plain combination.
        record: Keep the latest call's weights in the `Report` that the block is given.
    """
    if "_fastguide_request" in getattr(pipe, "__dict__", ()):
        raise RuntimeError("this pipeline is already inside fg.guide: leave that block first")
    request = make_request(pipe, omega, rule, record)
    stock: Any = type(pipe)
    with contextlib.ExitStack() as undo:
        if stock.__name__ in request.family.modular:
            request = _install_guider(pipe, request, undo)
        pipe.__dict__["_fastguide_request"] = request
        undo.callback(pipe.__dict__.pop, "_fastguide_request")
        if stock.__name__ in request.family.pipelines:
            object.__setattr__(pipe, "__class__", _guided_class(stock, stock.__call__))
            undo.callback(object.__setattr__, pipe, "__class__", stock)
        yield request.report


def _install_guider(pipe: Any, request: Request, undo: contextlib.ExitStack) -> Request:
    from fastguide.pipelines.guider import Guider

    guider = Guider(pipe, omega=request.omega, rule=request.rule, record=request.record)
    stock = {name: getattr(pipe, name) for name in ("guider", "guider_2") if hasattr(pipe, name)}
    pipe.__dict__.update(dict.fromkeys(stock, guider))
    undo.callback(pipe.__dict__.update, stock)
    return guider.request


@functools.cache
def _guided_class(stock: type, stock_call: Any) -> type:
    names = list(inspect.signature(stock_call).parameters)[1:]

    @functools.wraps(stock_call)
    def call(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        request = pipe.__dict__["_fastguide_request"]
        options = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
        with GuidedCall(request, pipe, prepare_options(request, options)).installed():
            return stock_call(pipe, **options)

    return subclass_calling(stock, call)
