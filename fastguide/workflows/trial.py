"""`fg.try_plan`: a plan beside the stock call, beside simply taking fewer steps, and beside diffusers' caches."""

import contextlib
import functools
import itertools
import logging
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastguide.evaluation.closeness import psnr
from fastguide.families import call_default
from fastguide.hosts.diffusers.guide import guide
from fastguide.hosts.diffusers.identity import denoisers
from fastguide.plans.plan import Plan
from fastguide.runtime.files import StrPath
from fastguide.sampling.guidance import Omega
from fastguide.sampling.report import Report
from fastguide.workflows.calibration_prompts import PROMPTS
from fastguide.workflows.loaded import batch_arguments

log = logging.getLogger(__name__)
SPEEDS = (2, 3, 4)


class Row(NamedTuple):
    passes: float | None  # as a share of the stock call's. A cache skips parts of passes.
    speed_up: float  # of the whole call, once everything is compiled and fitted
    psnr: float  # to the stock picture, in dB
    error: float | None  # a plan's own estimate, as in `report.error`
    shown: list[Tensor]  # [C, H, W] for each prompt: the picture, or a video's middle frame. Sound has none.


@dataclass(frozen=True)
class Trial:
    """`print` gives its table."""

    prompts: list[str]
    rows: dict[str, Row]

    def __str__(self) -> str:
        lines = [["", "Model passes", "Speed-up of the call", "PSNR to stock", "Estimated error"]]
        for name, row in self.rows.items():
            passes, error = (
                "" if v is None else format(v, spec) for v, spec in ((row.passes, ".0%"), (row.error, ".3f"))
            )
            lines.append([name, passes, f"{row.speed_up:.2f}x", "" if name == "stock" else f"{row.psnr:.1f} dB", error])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        cells = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
        return "".join(f"| {' | '.join(line)} |\n" for line in cells)

    def save_pictures(self, path: StrPath) -> None:
        from fastguide.evaluation.plots import plot_grid

        plot_grid({name: row.shown for name, row in self.rows.items()}, self.prompts, Path(path))


class _Timing(NamedTuple):
    whole: float
    steps: list[tuple[int, float]]  # each step's calls of the denoiser, and its seconds


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def _timed(pipe: Any, timings: list[_Timing]) -> Iterator[None]:
    scheduler, steps, calls, since = pipe.scheduler, [], 0, None
    stock = scheduler.step

    def count(*_: Any) -> None:
        nonlocal calls, since
        calls, since = calls + 1, since or _now()

    @functools.wraps(stock)
    def step(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls, since
        result, now = stock(*args, **kwargs), _now()
        steps.append((calls, now - (since or now)))
        calls, since = 0, now
        return result

    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(scheduler, "step", step))
        for model in denoisers(pipe):
            undo.enter_context(model.register_forward_pre_hook(count))
        start = _now()
        yield
        timings.append(_Timing(_now() - start, steps))


def _warm_seconds(own: list[_Timing], alike: list[_Timing], outside: float) -> float:
    """Compiling and fitting fall into a few steps, so each counts as the median of its kind in the calls `alike`.

    Without any such calls, as for a cache, whose steps skip unseen parts of a pass, each counts as it was.
    """
    kinds: dict[int, list[float]] = {}
    for calls, seconds in (step for timing in alike for step in timing.steps):
        kinds.setdefault(calls, []).append(seconds)
    steps = (step for timing in own for step in timing.steps)
    return len(own) * outside + sum(statistics.median_low(kinds.get(calls, [took])) for calls, took in steps)


def _caches(steps: int) -> dict[str, Any]:
    from diffusers import hooks

    first_block = {f"FirstBlockCache {limit}": hooks.FirstBlockCacheConfig(limit) for limit in (0.05, 0.1, 0.2, 0.4)}
    warm_up = max(steps // 10, 2)
    return first_block | {
        f"TaylorSeer, 1 in {every}": hooks.TaylorSeerCacheConfig(
            every, warm_up, None, 1, torch.float32, use_lite_mode=True
        )
        for every in (2, 3, 4, 5)
    }


@contextlib.contextmanager
def _cached(pipe: Any, config: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for model in denoisers(pipe) if config else ():
            model.enable_cache(config)
            undo.callback(model.disable_cache)
        yield


@contextlib.contextmanager
def _planned(pipe: Any, omega: Omega | None, plan: Plan | None) -> Iterator[Report]:
    with warnings.catch_warnings(), guide(pipe, omega=omega, plan=plan) as report:
        warnings.filterwarnings("ignore", ".*to stay within max_error")  # the table gives the passes
        yield report


def _shown(pixels: Tensor) -> list[Tensor]:
    pictures = pixels[:, pixels.shape[1] // 2] if pixels.ndim == 5 else pixels
    return [picture.movedim(-1, 0).clone() for picture in pictures] if pictures.ndim == 4 else []


def try_plan(
    pipe: Any,
    plan: Plan,
    prompts: Sequence[str] = PROMPTS[:1],
    *,
    speeds: Sequence[float] = SPEEDS,
    omega: Omega | None = None,
    seed: int = 0,
    caches: bool = False,
    **options: Any,
) -> Trial:
    """How fast a plan makes a diffusers pipeline, and how close it stays: `print(fg.try_plan(pipe, plan, ["a fox"]))`.

    Each prompt costs about three pictures' passes, and should be one that the plan has not recorded. `omega` is as in
    `fg.guide`, and `options` go to the pipeline. With `caches`, diffusers' caches are tried at eight settings too. No
    more than two decoded results are held at once.
    """
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    steps = options.pop("num_inference_steps", None) or call_default(pipe, "num_inference_steps")
    ways: dict[str, tuple[int, Plan | None, Any]] = {"stock": (steps, None, None)}
    for speed in speeds:
        fewer = max(1, int(steps / speed))
        ways |= {f"plan at speed {speed:g}": (steps, plan.at_speed(speed), None), f"{fewer} steps": (fewer, None, None)}
    ways |= {name: (steps, None, config) for name, config in _caches(steps).items()} if caches else {}

    found: dict[str, list[tuple[int, float, float, list[Tensor]]]] = {name: [] for name in ways}
    timings: dict[str, list[_Timing]] = {name: [] for name in ways}
    for number, prompt in enumerate(prompts):
        stock = None
        for name, (count, own, config) in tqdm(list(ways.items()), f"trying prompt {number + 1}"):
            arguments = batch_arguments(pipe, [prompt], [seed + number], options | {"num_inference_steps": count})
            try:
                with _cached(pipe, config), _planned(pipe, omega, own) as report, _timed(pipe, timings[name]):
                    pixels = torch.as_tensor(pipe(**{"output_type": "np"} | arguments)[0]).float().cpu()
            except (AttributeError, ValueError, RuntimeError, TypeError) as failure:
                if config is None or isinstance(failure, torch.OutOfMemoryError):
                    raise
                log.warning("%s does not work on this model: %s", name, failure)
                del ways[name]
                continue
            stock = pixels if stock is None else stock
            found[name].append((report.rows, psnr(pixels, stock), report.error, _shown(pixels)))
            del pixels

    outside = min(timing.whole - sum(s for _, s in timing.steps) for name in ways for timing in timings[name])
    rows, seconds = {}, {}
    for name, (_, own, config) in ways.items():
        alike = [t for other, way in ways.items() if not way[2] and bool(way[1]) == bool(own) for t in timings[other]]
        seconds[name] = _warm_seconds(timings[name], [] if config else alike, outside)
        passes, psnrs, errors, shown = zip(*found[name], strict=True)
        share = None if config else sum(passes) / max(sum(entry[0] for entry in found["stock"]), 1)
        closeness, error = statistics.fmean(psnrs), statistics.fmean(errors) if own else None
        rows[name] = Row(share, seconds["stock"] / seconds[name], closeness, error, [*itertools.chain(*shown)])
    return Trial(prompts, rows)
