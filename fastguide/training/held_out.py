"""Judging finished samples and real ones with a task's reward and features."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastguide.runtime import processes
from fastguide.sampling.euler import sample
from fastguide.sampling.flow import Cond
from fastguide.step.calls import Weight
from fastguide.training import batches
from fastguide.training.objective import Task, noise_like
from fastguide.training.rewards import features_of, judge
from fastguide.training.settings import Settings

Work = Callable[[int, Tensor, Cond], tuple[Tensor, ...]]


def _over_data(task: Task, settings: Settings, limit: int | None, work: Work, doing: str) -> list[Tensor]:
    """`work` on each batch, shared out among the processes. All of them get all the results."""
    numbered = enumerate(batches.subset(task.dataset, settings.batch_size, task.device, limit))
    share = itertools.islice(numbered, processes.rank(), None, processes.count())
    total = math.ceil(min(len(task.dataset), limit or math.inf) / settings.batch_size / processes.count())  # type: ignore[arg-type]
    shown = tqdm(share, doing, total, leave=False, disable=not task.progress, mininterval=1)
    done = {number: [value.cpu() for value in work(number, *batch)] for number, batch in shown}
    merged = {number: values for part in processes.gather(done) for number, values in part.items()}
    return [torch.cat(column).to(task.device) for column in zip(*(merged[n] for n in sorted(merged)), strict=True)]


def real_data(task: Task, settings: Settings, limit: int | None = None) -> list[Tensor]:
    """The [N, D] features of the task's latents, and the [N, E] embeddings of their conds."""

    def work(_: int, latents: Tensor, cond: Cond) -> tuple[Tensor, ...]:
        return features_of(task, latents, settings.reward_batch_size), task.flow.embedding(cond)

    return _over_data(task, settings, limit, work, "real features")


def outcomes(
    task: Task, settings: Settings, omega: Weight, limit: int | None = None, with_features: bool = True
) -> list[Tensor]:
    """The [N] rewards and [N, D] features of a sample for each of the task's conds. Every call uses the same noise."""
    flow, size = task.flow, settings.reward_batch_size

    def work(number: int, latents: Tensor, cond: Cond) -> tuple[Tensor, ...]:
        noise = noise_like(latents, np.random.default_rng(number))
        x1 = sample(
            flow.velocity, noise, cond, negative=flow.negative, omega=omega, steps=settings.sampling_steps,
            shift=settings.shift, embed=flow.embed, adjust=flow.adjust, backend=task.backend,
        )  # fmt: skip
        return judge(task, x1, cond, size, with_features)

    return _over_data(task, settings, limit, work, "probing")


def mean_reward(task: Task, settings: Settings, omega: Weight) -> float:
    return float(outcomes(task, settings, omega, with_features=False)[0].mean())
