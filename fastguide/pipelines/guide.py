"""`with fg.guide(pipe, omega=...)`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fastguide.pipelines.call import GuidedCall
from fastguide.pipelines.identity import control_names, denoiser_names, denoisers
from fastguide.pipelines.options import NO_ENCODER, Scale, call_names, count_prompts
from fastguide.pipelines.passes import Layout, Restart
from fastguide.pipelines.request import Refusal, Report, Request, make_request
from fastguide.pipelines.standins import subclass, substituting
from fastguide.sampling.weights import Omega
from fastguide.step.rules import GuidanceRule

ATTEMPTS = 5  # one for each part of a layout that can be guessed wrong, and one more

_requests: dict[int, Request] = {}  # of the pipelines that are inside a block, by id
_layouts: WeakKeyDictionary[type, Layout] = WeakKeyDictionary()  # of the classes that the usual guess does not fit


@contextlib.contextmanager
def guide(
    pipe: Any, *, omega: Omega | None = None, rule: GuidanceRule | None = None, record: bool = False
) -> Iterator[Report]:
    """Guides every call of a diffusers pipeline inside the block, in place of the scale that the call passes.

        with fg.guide(pipe, omega=fg.Interval(4.0, 0.1, 0.6)):
            images = pipe("a red fox in snow").images

    Only `pipe` itself is changed, so other pipelines may use its models meanwhile.

    Args:
        pipe: A pipeline whose loop has two passes and one scheduler step, or one that has a guider. A call checks the
            loop as it runs, and raises a `TypeError` with the reason if it has another shape.
        omega: A number, a tensor with a weight for each prompt, a function of s, or any schedule. It is diffusers'
            scale minus 1. Without it, the call's own guidance stands.
        rule: `Rescale`, `ZeroStar` or `APG`, in place of the plain combination.
        record: Keep the latest call's weights in the `Report` that the block is given.
    """
    stock: Any = type(pipe)
    names = denoiser_names(pipe)
    if not names or "scheduler" not in pipe.__dict__:
        raise Refusal(f"it has no {'scheduler' if names else 'denoiser'}").of(stock)
    request = make_request(pipe, omega, rule, record)
    if _requests.setdefault(id(pipe), request) is not request:
        raise RuntimeError("this pipeline is already inside fg.guide: leave that block first")
    with contextlib.ExitStack() as undo:
        undo.callback(_requests.pop, id(pipe))
        if "guider" in pipe.__dict__:
            request = _install_guider(pipe, request, undo)
        elif hasattr(stock, "blocks"):
            raise Refusal("it is modular, and has no guider").of(stock)
        else:
            watched = (*names, *control_names(pipe), "scheduler")
            object.__setattr__(pipe, "__class__", subclass(stock, stock.__call__, watched, _call))
            undo.callback(object.__setattr__, pipe, "__class__", stock)
        yield request.report


def _install_guider(pipe: Any, request: Request, undo: contextlib.ExitStack) -> Request:
    from fastguide.pipelines.guider import Guider

    if request.omega is None:
        if request.rule is not None or request.record:
            raise ValueError("on a pipeline with a guider, rule and record need omega too")
        return request
    guider = Guider(pipe, omega=request.omega, rule=request.rule, record=request.record)
    stock = {name: part for name, part in pipe.__dict__.items() if "guider" in name and part is not None}
    pipe.__dict__.update(dict.fromkeys(stock, guider))
    undo.callback(pipe.__dict__.update, stock)
    return guider.request


def _call(pipe: Any, stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = _requests.get(id(pipe))
    if request is None or type(pipe).__bases__ != (stock,):  # a copy that was made inside a block
        return stock.__call__(pipe, *args, **kwargs)
    positional, names = call_names(stock)
    given = dict(**dict(zip(positional, args, strict=False)), **kwargs)
    rewind, layout = _random_state(given), _layouts.get(stock, Layout())
    for _ in range(ATTEMPTS):
        options = {name: list(value) if type(value) is list else value for name, value in given.items()}
        call = GuidedCall(request, pipe, Scale(request, pipe, names, options), count_prompts(options), layout)
        leading = [options.pop(name) for name in positional[: len(args)]]
        try:
            with substituting(pipe, call.stand_in):
                result = stock.__call__(pipe, *leading, *args[len(leading) :], **options)
            if not call.steps_taken and not pipe.__dict__.get("_interrupt"):
                raise Refusal("it never stepped its scheduler")
            return result
        except Refusal as refusal:
            raise refusal.of(stock) from None
        except (TypeError, AttributeError) as error:
            if call.scale.cannot_encode and not (call.calls or call.steps_taken) and "NoneType" in str(error):
                raise ValueError(NO_ENCODER) from error
            raise
        except Restart as restart:
            layout = restart.layout
        finally:
            call.stand_ins.clear()  # which refer back to the call, and so would keep its tensors
        _layouts[stock] = Layout(cond=layout.cond if layout.joint else None, sign=layout.sign)
        rewind()
        for model in denoisers(pipe):
            if getattr(model, "is_cache_enabled", False):
                model._reset_stateful_cache()
    raise Refusal("its first step differs each time that it runs").of(stock)


def _random_state(options: dict[str, Any]) -> Callable[[], None]:
    """A function that makes a call draw the same noise again."""
    given = options.get("generator") or torch.default_generator
    generators = given if isinstance(given, list) else [given]
    if given is torch.default_generator and torch.cuda.is_initialized():
        generators.extend(torch.cuda.default_generators)
    states = [generator.get_state() for generator in generators]

    def rewind() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return rewind
