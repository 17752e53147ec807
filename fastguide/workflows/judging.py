"""The end of a pipeline's training: judges that had no part in it compare the schedule with hand-set ones."""

import dataclasses
import json
import math
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from fastguide.data.cache import EncodedDataset
from fastguide.evaluation.metrics import load_dinov2
from fastguide.evaluation.plots import plot_trade_off
from fastguide.evaluation.verdict import LEARNED, Outcome, Point, Verdict, name_of
from fastguide.runtime import processes
from fastguide.runtime.files import write_atomically
from fastguide.runtime.outputs import in_the_way, own_files, refuse_foreign
from fastguide.sampling.grid import time_grid
from fastguide.sampling.stepper import Stepper
from fastguide.schedules import DialSchedule, Interval, NetworkSchedule, Schedule, load_schedule
from fastguide.schedules.base import WEIGHTS_FILE
from fastguide.training import held_out
from fastguide.training.axes import Axes
from fastguide.training.caption_head import CaptionHead
from fastguide.training.objective import Task
from fastguide.training.run_folder import CHECKPOINT_FILE
from fastguide.training.settings import Settings
from fastguide.workflows.backbone import Backbone
from fastguide.workflows.rewards import LastCall

FEWEST_PROMPTS = 4
REAL_IMAGES = 2048  # that the judge of alignment is fitted on, and that the distance is measured to
# A Frechet distance's bias and noise grow with its dimensions, so it takes only the real features' leading axes.
MOST_AXES, PROMPTS_AN_AXIS = 32, 8
SIDES = 56, 224  # the least and the most that DINOv2 is shown
# The weights that are tried on each part of the steps.
RIVALS = {(0, 1): (0, 0.5, 1.5, 3, 6.5), (0.15, 0.6): (2, 6.5), (0.4, 1): (2, 6.5)}
FILES = VERDICT_FILE, PLOT_FILE = "verdict.json", "trade-off.png"
LEARNED_FOLDER = "learned"


class Dinov2Judge:
    def __init__(self, source: str) -> None:
        """It waits in the host's memory until it is needed."""
        self.model, self.processor = load_dinov2(source, torch.device("cpu"))

    def __call__(self, images: Tensor) -> Tensor:
        """[B, 3, H, H] in [0, 1] -> [B, 5, D]: the class token, and the mean patch token of each quarter."""
        patch = self.model.config.patch_size
        patches = math.ceil(min(max(images.shape[-1], SIDES[0]), SIDES[1]) / patch)
        resized = F.interpolate(images, patches * patch, mode="bicubic", antialias=True).clamp(0, 1)
        mean, std = images.new_tensor([self.processor.image_mean, self.processor.image_std])[..., None, None]
        tokens = self.model.to(images.device)((resized - mean) / std).last_hidden_state
        quarters = F.adaptive_avg_pool2d(tokens[:, 1:].mT.unflatten(2, (patches, patches)), 2)
        return torch.cat([tokens[:, :1], quarters.flatten(2).mT], 1)


def _passes(omega: Schedule, embeddings: Tensor, settings: Settings) -> float:
    """The mean for one picture, over the prompts with these embeddings."""
    bound = omega.bind(embeddings) if isinstance(omega, NetworkSchedule) else omega
    steps = Stepper(omega=bound, times=time_grid(settings.sampling_steps, settings.shift))
    return sum(step.passes(len(embeddings)) for step in steps) / len(embeddings)


def compare(
    judge: Dinov2Judge,
    backbone: Backbone,
    task: Task,
    prompts: EncodedDataset,
    settings: Settings,
    schedule: NetworkSchedule,
) -> Verdict:
    """Samples the conds of `prompts`, which training has not seen. `task` holds the real pairs."""
    tokens = LastCall(lambda latents: judge(backbone.decode(latents)).flatten(1))
    real, embeddings = held_out.real_data(dataclasses.replace(task, features=tokens), settings, REAL_IMAGES)
    head, count, width = CaptionHead.fit(real, embeddings), len(prompts), judge.model.config.hidden_size
    axes = Axes.of(real[:, :width], max(1, min(MOST_AXES, count // PROMPTS_AN_AXIS)))
    judged = dataclasses.replace(
        task,
        dataset=prompts,  # type: ignore[arg-type]
        reward=lambda latents, cond: head(tokens(latents), task.flow.embedding(cond)).exp(),
        features=lambda latents: axes(tokens(latents)[:, :width]),
        progress=False,
    )

    learned: dict[str, Schedule] = {LEARNED: schedule}
    if isinstance(schedule, DialSchedule):
        turned = {k: {f"{LEARNED}, strength {k}": schedule.at_strength(k)} for k in (0, 1)}
        learned = turned[0] | learned | turned[1]
    rivals = [Interval(w, *time_grid(part, settings.shift)) for part, weights in RIVALS.items() for w in weights]
    _, asked = held_out.real_data(dataclasses.replace(judged, features=lambda x: x.flatten(1)[:, :1]), settings)
    points, reference = [], axes(real[:, :width])
    for omega in tqdm([*learned.values(), *rivals], "judging", unit=" schedules", disable=not task.progress):
        alignments, features = held_out.outcomes(judged, settings, omega)
        points.append(Point.of(alignments, features, reference, _passes(omega, asked, settings)))
    ours, theirs = points[: len(learned)], points[len(learned) :]
    return Verdict(dict(zip(learned, ours, strict=True)), dict(zip(rivals, theirs, strict=True)), count)


def refuse_foreign_verdict(out: Path) -> None:
    refuse_foreign(out, FILES)
    kept = out / LEARNED_FOLDER
    if os.path.lexists(kept) and not ((out / CHECKPOINT_FILE).exists() and load_schedule(kept).provenance.training):
        raise in_the_way(kept)


def settle(verdict: Verdict, learned: NetworkSchedule, out: Path) -> Schedule:
    """Writes the verdict into `out`, and returns the schedule that `out` then holds."""
    result = verdict.best_hand_set().made_for(learned.provenance) if verdict.outcome() is Outcome.WORSE else learned
    figures = {
        name: (point.alignment.value, point.distance.value, point.alignment.margin(), point.distance.margin())
        for name, point in verdict.points().items()
    }

    def write() -> None:
        if result is not learned:
            learned.save(out / LEARNED_FOLDER)
            result.save(out)
            (out / WEIGHTS_FILE).unlink()
        curves = {f"to {name_of(c[-1])}": [figures[name_of(rival)] for rival in c] for c in verdict.curves()}
        curves[LEARNED] = [figures[name] for name in verdict.learned]
        columns = "alignment", "distance", "alignment_margin", "distance_margin"
        table = {name: dict(zip(columns, row, strict=True)) for name, row in figures.items()}
        for name, point in verdict.points().items():
            table[name]["passes"] = point.passes
        for name in verdict.learned:
            table[name] |= {"lead": (lead := verdict.lead(name)).value, "lead_margin": lead.margin()}
        record = {"outcome": verdict.outcome().name.lower(), "prompts": verdict.samples, "schedules": table}
        record["best_hand_set"] = name_of(verdict.best_rival())
        with own_files(out, FILES):
            write_atomically(out / VERDICT_FILE, json.dumps(record, indent=2) + "\n")
            plot_trade_off({"on held-out prompts": curves}, "alignment", "Frechet distance", out / PLOT_FILE)

    processes.on_first(write)
    return result
