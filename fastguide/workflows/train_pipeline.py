"""`fg.train_pipeline`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fastguide.data import DEFAULT_ENCODING
from fastguide.families import text_to_image_family
from fastguide.runtime import processes
from fastguide.runtime.files import StrPath
from fastguide.schedules import Schedule
from fastguide.training.settings import choose_objective
from fastguide.workflows.options import BackboneOptions, TrainOptions
from fastguide.workflows.rewards import ImageReward
from fastguide.workflows.training import Job, run_job


def _take(kind: Any, options: dict[str, Any]) -> Any:
    """The settings of `kind`, from those of `options` that are its fields. They are removed there."""
    return kind(**{field.name: options.pop(field.name) for field in dataclasses.fields(kind) if field.name in options})


def train_pipeline(
    pipe: Any,
    data: StrPath | Sequence[Any],
    *,
    out: StrPath = "runs/train",
    resume: bool = False,
    reward: str | ImageReward = TrainOptions.reward,
    objective: str | None = None,
    preset: str | None = None,
    cache: StrPath = TrainOptions.cache,
    encoding: str = DEFAULT_ENCODING,
    trackers: Sequence[str] = (),
    compile: bool = False,
    cuda_graph: bool | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    **options: Any,
) -> Schedule:
    """What `fastguide train` does, on a text-to-image pipeline that is already loaded. It leaves `pipe` as it found it.

        pipe.load_lora_weights("style.safetensors")
        schedule = fg.train_pipeline(pipe.to("cuda"), "photos", out="runs/style")

    It returns the schedule that `out` holds: the learned one, or the best hand-set one if the judges find that better.

    Args:
        pipe: It may have LoRAs, quantised models or offloading.
        data: A folder or file of captioned images, or a sequence of (image, caption) pairs or of rows with such
            columns, as a table of the `datasets` library is. It must give the same images each time that it is read.
        reward: What `--reward` takes, or a function from [B, 3, H, W] images in [0, 1] and their captions to [B].
        device: Where to train. By default where the pipeline runs.
        options: Like the other arguments, the command's options under their names in Python, such as `steps=`,
            `resolution=` or `negative_prompt=`.
    """
    text_to_image_family(type(pipe).__name__)
    device = processes.join(torch.device(device or pipe._execution_device))
    options |= {"reward": "own" if callable(reward) else reward, "cache": str(cache)}
    job = Job(
        Path(data) if isinstance(data, str | os.PathLike) else data,
        Path(out),
        choose_objective(objective, preset),
        preset,
        backbone=_take(BackboneOptions, options),
        options=_take(TrainOptions, options),
        changes=options,
        own_reward=reward if callable(reward) else None,
        encoding=encoding,
        trackers=trackers,
        resume=resume,
        loop={"compile": compile, "cuda_graph": cuda_graph, "seed": seed},
    )
    result = run_job(job, lambda: pipe, device)
    if processes.rank() == 0:
        print(result.summary(job.out))
    return result.schedule
