"""The paper's learned baselines (Galashov et al. 2026): the energy kernel in place of a discriminator."""

from typing import Any

import torch
from torch import Tensor

from fastguide.sampling.flow import Cond, map_cond
from fastguide.schedules import NetworkSchedule
from fastguide.training.distances import Cloud, energy_score_and_gradient
from fastguide.training.objective import Task, Tensors
from fastguide.training.one_step import OneStepObjective, Paths
from fastguide.training.settings import MmdSettings
from fastguide_kernels.reference.algebra import dot


class MarginalConsistency(OneStepObjective):
    """Eq. 9: each cloud of guided particles against a cloud of real ones, all from images of their own."""

    settings: MmdSettings
    prompts = slice(None)  # the particles of a cloud that have a prompt of their own

    def __init__(self, task: Task, settings: MmdSettings, schedule: NetworkSchedule) -> None:
        super().__init__(task, settings, schedule)
        self.compiled_loss = task.compiled(self.loss)

    def group_size(self) -> int:
        return min(self.settings.particles, self.settings.batch_size)

    def weight(self, x_s: Tensor, stats: Tensor, embedding: Tensor) -> Tensor:
        """What the particles of a cloud share goes through the network once."""
        if self.leaves is None:
            return super().weight(x_s, stats, embedding)
        stats, embedding = (value.unflatten(0, (-1, self.group_size())) for value in (stats, embedding))
        times = stats[:, 0], torch.eye(len(stats), device=stats.device)[:, None]
        return self.leaves.omega(stats, embedding[:, self.prompts], times).flatten()

    def loss(self, batch: Paths) -> tuple[Tensor, Tensor]:
        """The mean distance less eta times the mean reward, and its [B] derivatives by the weights."""
        size, group, eta = len(batch.omega), self.group_size(), self.settings.reward_weight
        fake, real = (
            x.reshape(size // group, group, -1) for x in (self.step_to(batch.t, batch, batch.omega), batch.real)
        )
        distance, gradient = energy_score_and_gradient(fake, Cloud.of(real), self.settings.exponent)
        slopes = group * (batch.t - batch.s) * dot(gradient.flatten(0, 1), batch.direction)
        return distance.mean().sub(batch.reward.mean(), alpha=eta), slopes.sub(batch.reward_slope, alpha=eta) / size

    def update(self, batch: Paths, phase: None) -> Tensors:
        omega = batch.omega.detach()
        loss, slopes = self.compiled_loss(batch._replace(omega=omega))
        self.optimisers["schedule"].descend(self.omega(batch).dot(slopes))
        return {"omega": omega.mean(), "reward": batch.reward.mean(), "loss": loss}


class SelfConsistency(MarginalConsistency):
    """The stronger condition: both clouds are noised from one image."""

    prompts = slice(1)

    @classmethod
    def items(cls, settings: Any) -> int:
        return max(1, settings.batch_size // settings.particles)

    def pair_up(self, latents: Tensor, cond: Cond) -> tuple[tuple[Tensor, Cond], tuple[Tensor, Cond]]:
        def spread(value: Tensor) -> Tensor:
            return value.repeat_interleave(self.group_size(), dim=0)

        pair = spread(latents), map_cond(spread, cond)
        return pair, pair
