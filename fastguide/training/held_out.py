"""Judging finished samples with training's own reward and features."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastguide.runtime import processes
from fastguide.sampling.euler import sample
from fastguide.sampling.flow import Cond
from fastguide.step.calls import Weight
from fastguide.training import batches
from fastguide.training.distances import energy_distance
from fastguide.training.objective import Task, noise_like
from fastguide.training.rewards import features_of, judge
from fastguide.training.settings import Settings

CONSTANTS = (0.0, 0.5, 1.5, 3.0, 6.5, 12.0)


def _over_data(
    task: Task, settings: Settings, limit: int | None, work: Callable[[int, Tensor, Cond], tuple[Tensor, ...]]
) -> list[Tensor]:
    """`work` on each batch, shared out among the processes. All of them get all the results."""
    numbered = enumerate(batches.subset(task.dataset, settings.batch_size, task.device, limit))
    share = itertools.islice(numbered, processes.rank(), None, processes.count())
    done = {number: [value.cpu() for value in work(number, *batch)] for number, batch in share}
    merged = {number: values for part in processes.gather(done) for number, values in part.items()}
    return [torch.cat(column).to(task.device) for column in zip(*(merged[n] for n in sorted(merged)), strict=True)]


def real_data(task: Task, settings: Settings, limit: int | None = None) -> list[Tensor]:
    """The [N, D] features of the task's latents, and the [N, E] embeddings of their conds."""

    def work(_: int, latents: Tensor, cond: Cond) -> tuple[Tensor, ...]:
        return features_of(task, latents, settings.reward_batch_size), task.flow.embedding(cond)

    return _over_data(task, settings, limit, work)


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

    return _over_data(task, settings, limit, work)


def mean_reward(task: Task, settings: Settings, omega: Weight) -> float:
    return float(outcomes(task, settings, omega, with_features=False)[0].mean())


class Point(NamedTuple):
    reward: float
    distance: float


class Comparison(NamedTuple):
    learned: Point
    constants: dict[float, Point]
    samples: int

    def constant_distance(self) -> float | None:
        """The least distance at which constant guidance, between the weights tried, reaches the learned reward."""
        target, points = self.learned.reward, list(self.constants.values())
        reached = [point.distance for point in points if point.reward >= target]
        for low, high in map(sorted, itertools.pairwise(points)):
            if low.reward < target < high.reward:
                reached.append(float(np.interp(target, (low.reward, high.reward), (low.distance, high.distance))))
        return min(reached, default=None)

    def verdict(self) -> str:
        rival, ours = self.constant_distance(), self.learned.distance
        if rival is None:
            return "The learned schedule reaches a higher reward than any constant weight tried."
        outcome = "beats" if ours < rival else "DOES NOT beat"
        figures = f"at equal reward its distance is {ours:.4g} against {rival:.4g}"
        return f"The learned schedule {outcome} constant guidance: {figures}."


def compare_with_constant(task: Task, settings: Settings, schedule: Weight) -> Comparison:
    """On `task.dataset`, which training should not have seen."""
    real, _ = real_data(task, settings)

    def point(omega: Weight) -> Point:
        rewards, features = outcomes(task, settings, omega)
        return Point(float(rewards.mean()), float(energy_distance(features, real)))

    return Comparison(point(schedule), {omega: point(omega) for omega in CONSTANTS}, len(real))
