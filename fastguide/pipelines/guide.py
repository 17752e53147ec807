"""`with fg.guide(pipe, omega=...)`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fastguide.pipelines.call import GuidedCall
from fastguide.pipelines.identity import control_names, denoiser_names, denoisers
from fastguide.pipelines.options import NO_ENCODER, Scale, call_names, count_prompts
from fastguide.pipelines.passes import Layout, Restart
from fastguide.pipelines.request import Refusal, Report, Request, make_request
from fastguide.pipelines.standins import subclass, substituting
from fastguide.plans.plan import Plan
from fastguide.runtime.fingerprints import fingerprint
from fastguide.sampling.pilots import Calibrating
from fastguide.sampling.weights import Omega
from fastguide.step.rules import GuidanceRule

ATTEMPTS = 5  # one for each part of a layout that can be guessed wrong, and one more

_requests: dict[int, Request] = {}  # of the pipelines that are inside a block, by id
_layouts: WeakKeyDictionary[type, Layout] = WeakKeyDictionary()  # of the classes that the usual guess does not fit


@contextlib.contextmanager
def guide(
    pipe: Any,
    *,
    omega: Omega | None = None,
    rule: GuidanceRule | None = None,
    plan: Plan | None = None,
    calibrate: Plan | None = None,
    record: bool = False,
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
        plan: A `Plan`, which runs the models on only some of the steps.
        calibrate: A `Plan` to record the calls in. They give their ordinary results. Until the plan has 16 samples,
            each also runs a second time without callbacks, to measure how errors grow.
        record: Keep the latest call's weights in the `Report` that the block is given.
    """
    stock: Any = type(pipe)
    names = denoiser_names(pipe)
    if not names or "scheduler" not in pipe.__dict__:
        raise Refusal(f"it has no {'scheduler' if names else 'denoiser'}").of(stock)
    request = make_request(pipe, omega, rule, record, plan, calibrate)
    if _requests.setdefault(id(pipe), request) is not request:
        raise RuntimeError("this pipeline is already inside fg.guide: leave that block first")
    with contextlib.ExitStack() as undo:
        undo.callback(_requests.pop, id(pipe))
        if "guider" in pipe.__dict__:
            request = _requests[id(pipe)] = _install_guider(pipe, request, undo)
        elif hasattr(stock, "blocks"):
            raise Refusal("it is modular, and has no guider").of(stock)
        if request.planned or "guider" not in pipe.__dict__:
            watched = (*names, *control_names(pipe), "scheduler")
            object.__setattr__(pipe, "__class__", subclass(stock, stock.__call__, watched, _call))
            undo.callback(object.__setattr__, pipe, "__class__", stock)
        yield request.report


def _install_guider(pipe: Any, request: Request, undo: contextlib.ExitStack) -> Request:
    from fastguide.pipelines.guider import Guider

    if request.omega is None and (request.rule is not None or request.record):
        raise ValueError("on a pipeline with a guider, rule and record need omega too")
    if request.planned and request.record:
        raise ValueError("on a pipeline with a guider, record does not go with a plan")
    stock = {name: part for name, part in pipe.__dict__.items() if "guider" in name and part is not None}
    if request.omega is not None:
        guider = Guider(pipe, omega=request.omega, rule=request.rule, record=request.record)
        pipe.__dict__.update(dict.fromkeys(stock, guider))
        undo.callback(pipe.__dict__.update, stock)
    if request.planned:  # which needs only the loop, and leaves the guidance to the guider
        guidance = stock.values() if request.omega is None else (repr(request.omega), request.rule)
        return replace(request, omega=None, rule=None, guider=fingerprint(*guidance))
    return request if request.omega is None else guider.request


def _call(pipe: Any, stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = _requests.get(id(pipe))
    if request is None or type(pipe).__bases__ != (stock,):  # a copy that was made inside a block
        return stock.__call__(pipe, *args, **kwargs)
    positional, names = call_names(stock)
    given = dict(**dict(zip(positional, args, strict=False)), **kwargs)
    rewind = _random_state(given)
    if request.calibrate is None:
        return _attempts(pipe, stock, request, args, given, rewind)[0]

    # A pipeline may write into the latents that it is given.
    again = {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    result, loops = _attempts(pipe, stock, request, args, given, rewind)
    if any(loop.wants_probe for loop in loops) and not pipe.__dict__.get("_interrupt"):
        again |= {name: None for name in ("callback", "callback_on_step_end") if name in again}
        again |= {"output_type": "latent"} if "output_type" in names else {}
        resume = _random_state(given)
        rewind()
        try:
            _attempts(pipe, stock, replace(request, report=Report()), args, again, rewind, loops)
        finally:
            resume()
    return result


def _attempts(
    pipe: Any,
    stock: Any,
    request: Request,
    args: tuple[Any, ...],
    given: dict[str, Any],
    rewind: Callable[[], None],
    earlier: Sequence[Calibrating] = (),
) -> tuple[Any, list[Calibrating]]:
    """The result of the call with the options `given`, and the loops that it has recorded."""
    (positional, names), layout = call_names(stock), _layouts.get(stock, Layout())
    for _ in range(ATTEMPTS):
        options = {name: list(value) if type(value) is list else value for name, value in given.items()}
        call = GuidedCall(request, pipe, Scale(request, pipe, names, options), count_prompts(options), layout, earlier)
        leading = [options.pop(name) for name in positional[: len(args)]]
        try:
            with substituting(pipe, call.stand_in):
                result = stock.__call__(pipe, *leading, *args[len(leading) :], **options)
            if not call.steps_taken and not pipe.__dict__.get("_interrupt"):
                raise Refusal("it never stepped its scheduler")
            call.check_ended()
            return result, [loop.calibrating for loop in call.planned if loop.calibrating]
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
        _layouts[stock] = Layout(False if layout.joint is False else None, layout.cond, layout.sign)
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
