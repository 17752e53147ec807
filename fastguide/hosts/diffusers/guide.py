"""`fg.guide`, `fg.enable` and `fg.disable`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fastguide.hosts.diffusers.attempts import run_call
from fastguide.hosts.diffusers.identity import check_architecture, check_backbone, denoiser_names, replaced_names
from fastguide.hosts.diffusers.request import Refusal, Request
from fastguide.hosts.diffusers.swapping import stock_class, subclass
from fastguide.plans.plan import Plan
from fastguide.plans.planner import Planner
from fastguide.sampling.guidance import Guidance, Omega
from fastguide.sampling.report import Report
from fastguide.step.rules import GuidanceRule

SLOT = "_fastguide"  # where a pipeline holds its request


@contextlib.contextmanager
def guide(
    pipe: Any,
    *,
    omega: Omega | None = None,
    rule: GuidanceRule | None = None,
    speed: float | None = None,
    max_error: float | None = None,
    plan: Plan | None = None,
    calibrate: Plan | None = None,
    record: bool = False,
) -> Iterator[Report]:
    """A block in which every call of a diffusers pipeline is faster, or is guided in place of the scale that it passes.

        with fg.guide(pipe, speed=3) as report:
            pipe("a red fox in snow")  # runs in full, and is learned from
            pipe("a blue dog")  # at most a third of the model passes

    Only `pipe` itself is changed, so other pipelines may use its models meanwhile. Copies of it that are made inside
    the block are guided as it is, until the block ends.

    Args:
        pipe: For `omega`, `rule` and `record`, its loop must have two passes and one scheduler step, or a guider. A
            call checks that as it runs, and raises a `TypeError` with the reason if the loop has another shape.
        omega: A number, a tensor with a weight for each prompt, a function of s, or any schedule. It is diffusers'
            scale minus 1. Without it, the call's own guidance stands.
        rule: `Rescale`, `ZeroStar` or `APG`, in place of the plain combination.
        speed: Run at most `1 / speed` of the model passes. Without `plan`, a call that too little is known about runs
            in full, with up to half as many passes again, and is learned from.
        max_error: The most that a call's latents may be estimated to differ from stock, over their norm: 0.3 by
            default. It outranks `speed`, unless it is `math.inf`. Alone, it asks for the fastest call within it.
        plan: A `Plan` to follow, which no call changes.
        calibrate: A `Plan` to record the calls in. Beside `speed` or `max_error`, only those that it must learn from.
        record: Keep the latest call's weights in the `Report` that the block is given.
    """
    kind, earlier = type(pipe), getattr(pipe, "__dict__", {}).get(SLOT)
    request = make_request(pipe, omega, rule, record, Planner.of(plan, calibrate, speed, max_error))
    attach(pipe, request)
    try:
        yield request.report
    finally:
        request.ended = True
        object.__setattr__(pipe, "__class__", kind)
        vars(pipe).update({SLOT: earlier}) if earlier else vars(pipe).pop(SLOT, None)


def enable(
    pipe: Any,
    *,
    omega: Omega | None = None,
    rule: GuidanceRule | None = None,
    speed: float | None = None,
    max_error: float | None = None,
    plan: Plan | None = None,
    calibrate: Plan | None = None,
    record: bool = False,
) -> Report:
    """`fg.guide` without a block: `report = fg.enable(pipe, speed=3)`. It lasts until `fg.disable(pipe)`.

    It replaces what the pipeline was enabled with before. A copy stays as it is until it is disabled itself.
    """
    request = make_request(pipe, omega, rule, record, Planner.of(plan, calibrate, speed, max_error))
    request.owner = 0  # so that a block, or another `enable`, may take its place
    attach(pipe, request)
    return request.report


def disable(pipe: Any) -> None:
    """Undoes `fg.enable`. It does nothing to a pipeline that is not guided."""
    if vars(pipe).pop(SLOT, None) is not None and not hasattr(vars(pipe).get("guider"), "request"):
        object.__setattr__(pipe, "__class__", stock_class(pipe))


def make_request(
    pipe: Any, omega: Omega | None, rule: GuidanceRule | None, record: bool, planner: Planner | None
) -> Request:
    if isinstance(omega, Tensor) and (omega.ndim == 0 or (omega.numel() and not omega.any())):
        omega = float(omega.flatten()[0])
    request = Request(Guidance(omega, rule), record, Report(planner=planner), id(pipe))
    _check(pipe, request)
    return request


def _check(pipe: Any, request: Request) -> None:
    """Refuses a pipeline without the parts that we need, and a schedule or a plan for another backbone."""
    if not denoiser_names(pipe) or "scheduler" not in vars(pipe):
        raise Refusal(f"it has no {'scheduler' if denoiser_names(pipe) else 'denoiser'}").of(type(pipe))
    if hasattr(type(pipe), "blocks") and "guider" not in vars(pipe) and (request.changes or request.record):
        raise Refusal("it is modular, and has no guider").of(type(pipe))
    if "guider" in vars(pipe) and request.guidance.omega is None and (request.changes or request.record):
        raise ValueError("on a pipeline with a guider, rule and record need omega too")
    check_backbone(request.guidance.schedule, pipe)
    if planner := request.report.planner:
        check_architecture(planner.calibration.backbone, pipe, "the plan was calibrated")


def attach(pipe: Any, request: Request | None) -> None:
    """Sends the pipeline's calls through us. Without a request, they follow that of its guider."""
    earlier, stock = vars(pipe).get(SLOT), stock_class(pipe)
    if request and earlier and earlier.owner == id(pipe) and not earlier.ended:
        raise RuntimeError("this pipeline is already inside fg.guide: leave that block first")
    object.__setattr__(pipe, "__class__", subclass(stock, stock.__call__, replaced_names(pipe), _call))
    if request:
        vars(pipe)[SLOT] = request
    if "diffusers" in sys.modules:
        _follow_from_pipe()


def _call(pipe: Any, stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request, of_guider = vars(pipe).get(SLOT), getattr(vars(pipe).get("guider"), "request", None)
    if request is None or request.ended:
        request = of_guider
    elif of_guider and request.guidance.omega is None:
        request = Request(of_guider.guidance, of_guider.record, request.report, request.owner)
    if request is None or stock_class(pipe) is not stock:  # the latter is a class that was derived from ours
        return stock.__call__(pipe, *args, **kwargs)
    return run_call(pipe, stock, request, args, kwargs)


@functools.cache
def _follow_from_pipe() -> None:
    """`from_pipe` builds a new pipeline of another class, which only a wrapper around it gets to see."""
    from diffusers import DiffusionPipeline
    from diffusers.pipelines import auto_pipeline

    def following(stock: Callable[..., Any]) -> Any:
        @functools.wraps(stock)
        def from_pipe(cls: type, pipeline: Any, **options: Any) -> Any:
            made, request = stock(vars(cls).get("_stock", cls), pipeline, **options), vars(pipeline).get(SLOT)
            if request and not request.ended:
                _check(made, request)
                attach(made, request)
            return made

        return classmethod(from_pipe)

    for kind in (DiffusionPipeline, *(v for k, v in vars(auto_pipeline).items() if k.startswith("AutoPipelineFor"))):
        kind.from_pipe = following(vars(kind)["from_pipe"].__func__)
