"""`fastguide calibrate`: a plan from ordinary calls of a pipeline, and its trial on prompts that it has not seen."""

import itertools
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastguide.evaluation.closeness import psnr
from fastguide.evaluation.plots import plot_grid
from fastguide.hosts.diffusers.guide import guide
from fastguide.plans import storage
from fastguide.plans.plan import Plan
from fastguide.runtime import processes
from fastguide.runtime.files import write_atomically
from fastguide.runtime.outputs import own_files
from fastguide.schedules import Schedule
from fastguide.workflows.calibration_prompts import PROMPTS

SAMPLES, HELD_OUT = 16, 4
SPEEDS = (2, 3, 4)
TABLE_FILE, SHEET_FILE = "trial.md", "trial.png"
OUTPUT_FILES = (*storage.FILES, TABLE_FILE, SHEET_FILE)
Batch = list[tuple[int, str]]  # seeds and prompts


class Outcome(NamedTuple):
    pixels: Tensor  # [B, ...] in [0, 1], with the channels last
    passes: int
    seconds: float  # for a picture, in the quickest batch: the first also pays for fitting and compiling


@dataclass(frozen=True)
class Calls:
    """How the pipeline is called. Without a schedule its own guidance stands."""

    pipe: Any
    schedule: Schedule | None
    steps: int
    options: dict[str, Any]
    batch_size: int
    seed: int

    def batches(self, prompts: Sequence[str], first: int = 0) -> list[Batch]:
        seeded = list(enumerate(prompts, self.seed + first))
        return [seeded[start : start + self.batch_size] for start in range(0, len(seeded), self.batch_size)]

    def run(self, batch: Batch, steps: int | None = None, omega: Schedule | None = None, **plans: Any) -> Outcome:
        seeds, prompts = zip(*batch, strict=True)
        generators, start = [torch.Generator().manual_seed(seed) for seed in seeds], time.perf_counter()
        with guide(self.pipe, omega=omega or self.schedule, **plans) as report:
            options = {"num_inference_steps": steps or self.steps, "generator": generators, "output_type": "np"}
            pixels = torch.as_tensor(self.pipe(prompt=list(prompts), **options, **self.options)[0])
        return Outcome(pixels, report.rows, (time.perf_counter() - start) / len(batch))


def split_prompts(given: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those to calibrate on, repeated with new seeds if there are few, and those to hold out."""
    prompts = sorted(set(given or PROMPTS))
    random.Random(0).shuffle(prompts)
    held = min(HELD_OUT, math.ceil((len(prompts) - 1) / 4))
    return list(itertools.islice(itertools.cycle(prompts[held:]), SAMPLES)), prompts[:held] or list(PROMPTS[:HELD_OUT])


def calibrate(calls: Calls, prompts: Sequence[str], also: Schedule | None) -> Plan:
    """Processes share the batches. If the calls turn out to be unguided, every other one is guided by `also`."""
    own, mine = Plan(), calls.batches(prompts)[processes.rank() :: processes.count()]
    for number, batch in enumerate(tqdm(mine, "calibrating", unit="batch", disable=processes.rank() > 0)):
        guided = number % 2 and not own.recordings[0].course.weights.any()
        calls.run(batch, omega=also if guided else None, calibrate=own)
    plan = Plan()
    for part in processes.gather(own):
        plan.merge(part)
    return plan


def trial(calls: Calls, plan: Plan, prompts: Sequence[str]) -> dict[str, Outcome]:
    """The stock calls, and at each speed the plan and simply fewer steps."""
    ways: dict[str, dict[str, Any]] = {"stock": {}}
    for speed in SPEEDS:
        fewer = max(1, calls.steps // speed)
        ways |= {f"plan at speed {speed}": {"plan": plan.at_speed(speed)}, f"{fewer} steps": {"steps": fewer}}
    outcomes = {}
    for name, way in tqdm(ways.items(), "held-out prompts"):
        pixels, passes, seconds = zip(*(calls.run(b, **way) for b in calls.batches(prompts, SAMPLES)), strict=True)
        outcomes[name] = Outcome(torch.cat(pixels), sum(passes), min(seconds))
    return outcomes


def table(outcomes: dict[str, Outcome]) -> str:
    stock = outcomes["stock"]
    lines = [
        f"| {'':<16} | Model passes | Speed-up of the call | PSNR to stock |",
        f"|{'-' * 18}|{'-' * 13}:|{'-' * 21}:|{'-' * 14}:|",
    ]
    for name, (pixels, passes, seconds) in outcomes.items():
        closeness = "" if name == "stock" else f"{psnr(pixels, stock.pixels):.1f} dB"
        lines.append(
            f"| {name:<16} | {passes / stock.passes:>12.0%} | {stock.seconds / seconds:>19.2f}x | {closeness:>13} |"
        )
    return "\n".join(lines) + "\n"


def calibrate_and_try(calls: Calls, given: Sequence[str], also: Schedule | None, out: Path) -> str | None:
    """Writes the plan, and then its trial. Returns the trial's table, in the first process."""
    prompts, held_out = split_prompts(given)
    plan = calibrate(calls, prompts, also)
    if processes.rank() > 0:
        return None
    with own_files(out, OUTPUT_FILES):
        plan.save(out)
        for name in (TABLE_FILE, SHEET_FILE):  # of an earlier plan
            (out / name).unlink(missing_ok=True)
        outcomes = trial(calls, plan, held_out)
        write_atomically(out / TABLE_FILE, text := table(outcomes))
        if (rank := outcomes["stock"].pixels.ndim) >= 4:  # sound has no picture, and a video shows its middle frame
            shown = {
                name: pixels[:, pixels.shape[1] // 2] if rank == 5 else pixels
                for name, (pixels, *_) in outcomes.items()
            }
            plot_grid({name: pixels.movedim(-1, 1) for name, pixels in shown.items()}, held_out, out / SHEET_FILE)
    return text
