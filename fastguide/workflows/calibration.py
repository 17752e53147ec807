"""`fastguide calibrate`: a plan from ordinary calls of a pipeline, and its trial on prompts that it has not seen."""

import itertools
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from fastguide.hosts.diffusers.guide import guide
from fastguide.hosts.diffusers.identity import check_architecture
from fastguide.plans import storage
from fastguide.plans.plan import Plan, load_plan
from fastguide.runtime import processes
from fastguide.runtime.files import write_atomically
from fastguide.runtime.outputs import own_files
from fastguide.schedules import Schedule
from fastguide.workflows.calibration_prompts import PROMPTS
from fastguide.workflows.loaded import batch_arguments
from fastguide.workflows.trial import try_plan

TABLE_FILE, SHEET_FILE = TRIAL_FILES = "trial.md", "trial.png"
MODEL_FILE = "plan.model"  # a hash of the name of the model that the folder's plan is for
OUTPUT_FILES = (*storage.FILES, MODEL_FILE, *TRIAL_FILES)


@dataclass(frozen=True)
class Calls:
    """How the pipeline is called. Without a schedule its own guidance stands."""

    pipe: Any
    schedule: Schedule | None
    options: dict[str, Any]
    batch_size: int
    seed: int


def split_prompts(given: Sequence[str], pictures: int, tried: int) -> tuple[list[str], list[str]]:
    """Those to calibrate on, repeated with new seeds if there are few, and those to hold out."""
    prompts = sorted(set(given or PROMPTS))
    random.Random(0).shuffle(prompts)
    held = min(tried, len(prompts) - 1)
    ours = [prompt for prompt in PROMPTS if prompt not in prompts]
    return list(itertools.islice(itertools.cycle(prompts[held:]), pictures)), (prompts[:held] + ours)[:tried]


def _taken(out: Path) -> FileExistsError:
    return FileExistsError(f"{out} holds the plan of another model: choose another --out, or delete that folder")


def refuse_another_model(out: Path, model: str, pipe: Any = None) -> None:
    """A plan of format 1 has no `MODEL_FILE`, and can be told only by its architecture, once `pipe` is loaded."""
    if not (out / storage.SETTINGS_FILE).exists():
        return
    if (out / MODEL_FILE).exists():
        if (out / MODEL_FILE).read_text() != model:
            raise _taken(out)
    elif pipe is not None:
        try:
            check_architecture(load_plan(out).backbone, pipe, "it was calibrated")
        except ValueError as error:
            raise _taken(out) from error


def calibrate(calls: Calls, prompts: Sequence[str], also: Schedule | None) -> Plan:
    """Processes share the batches. Calls that turn out to be unguided are made again with the schedule `also`."""
    own, size = Plan(), calls.batch_size
    firsts = range(0, len(prompts), size)[processes.rank() :: processes.count()]

    def record(omega: Schedule | None) -> None:
        for first in tqdm(firsts, "calibrating", unit="batch", disable=processes.rank() > 0):
            seeds = range(calls.seed + first, calls.seed + min(first + size, len(prompts)))
            arguments = batch_arguments(calls.pipe, prompts[first : first + size], seeds, calls.options)
            with guide(calls.pipe, omega=omega, calibrate=own):
                calls.pipe(**arguments | {"output_type": "latent"})

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fastguide can make no plan")
        try:
            record(calls.schedule)
            if also is not None and not any(recording.course.weights.any() for recording in own.recordings):
                record(also)
        except UserWarning as reason:
            raise ValueError(str(reason)) from None
    plan = Plan()
    for part in processes.gather(own):
        plan.merge(part)
    return plan


def save(plan: Plan, model: str, out: Path) -> None:
    with own_files(out, OUTPUT_FILES):
        for name in TRIAL_FILES:  # of an earlier plan
            (out / name).unlink(missing_ok=True)
        write_atomically(out / MODEL_FILE, model)
        plan.save(out)


def write_trial(calls: Calls, plan: Plan, prompts: Sequence[str], first_seed: int, caches: bool, out: Path) -> str:
    """Returns its table."""
    trial = try_plan(calls.pipe, plan, prompts, omega=calls.schedule, seed=first_seed, caches=caches, **calls.options)
    with own_files(out, TRIAL_FILES):
        write_atomically(out / TABLE_FILE, table := str(trial))
        if trial.rows["stock"].shown:
            trial.save_pictures(out / SHEET_FILE)
    return table
