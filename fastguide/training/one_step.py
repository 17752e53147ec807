"""What the paper's objectives share: the real and guided paths of algorithm 1, and the reward of eq. 19."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastguide.sampling.flow import Cond, take
from fastguide.schedules import ConvSchedule, LearnedSchedule, NetworkSchedule
from fastguide.step import backends
from fastguide.step.calls import geometric_stats
from fastguide.step.table import choose
from fastguide.training.objective import (
    FromBackbone,
    FromData,
    FromEmbeddings,
    FromGradient,
    FromReward,
    Objective,
    Task,
    noise_like,
)
from fastguide.training.rewards import reward_and_gradient
from fastguide.training.settings import OneStepSettings
from fastguide.training.times import draw_times
from fastguide_kernels.operands import Convention, Operands
from fastguide_kernels.reference.algebra import add_scaled, dot


class Paths(NamedTuple):
    """Real samples at time t, and all that a guided step from s to t needs. The first dimension is the batch."""

    s: Tensor
    t: Tensor
    real: FromData
    x_s: FromData
    real_embedding: FromEmbeddings
    embedding: FromEmbeddings
    v_cond: FromBackbone
    v_uncond: FromBackbone
    stats: FromBackbone
    omega: Tensor
    direction: Tensor  # d velocity / d omega
    reward: FromReward
    reward_slope: FromGradient  # d reward / d omega


def _noised(data: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    return noise.lerp(data, time.view(-1, *[1] * (data.ndim - 1)))  # Eq. 1


class OneStepObjective(Objective):
    settings: OneStepSettings
    selects_by_reward = True

    def __init__(self, task: Task, settings: OneStepSettings, schedule: NetworkSchedule) -> None:
        super().__init__(task, settings, schedule)
        self.compiled_weight = task.compiled(self.weight)

    @classmethod
    def new_schedule(cls, task: Task, settings: OneStepSettings) -> NetworkSchedule:
        if settings.generator == "conv":
            return ConvSchedule(task.embedding_dim, task.latent_shape, initial_omega=settings.initial_omega)
        return LearnedSchedule(task.embedding_dim, sees_state=settings.sees_state, initial_omega=settings.initial_omega)

    @classmethod
    def items(cls, settings: OneStepSettings) -> int:
        return 2 * settings.batch_size

    def pair_up(self, latents: Tensor, cond: Cond) -> tuple[tuple[Tensor, Cond], tuple[Tensor, Cond]]:
        """The data of the real path and of the guided path."""
        size = self.settings.batch_size
        real = latents[:size], take(cond, slice(size))
        return real, real if self.settings.shared_pairs else (latents[size:], take(cond, slice(size, None)))

    def group_size(self) -> int:
        """How many neighbouring samples share their times."""
        return 1

    @torch.no_grad()
    def draw(self, step: int, latents: Tensor, cond: Cond, rng: np.random.Generator) -> Paths:
        settings, flow = self.settings, self.task.flow
        (real, real_cond), (data, cond) = self.pair_up(latents, cond)
        times = np.repeat(draw_times(len(data) // self.group_size(), settings, rng), self.group_size(), axis=1)
        s, t = torch.tensor(times, dtype=torch.float32, device=data.device)
        epsilon = noise_like(real, rng)
        z = epsilon if settings.shared_noise else noise_like(data, rng)

        x_s, x_t = _noised(data, z, s), _noised(real, epsilon, t)
        v_cond, v_uncond = flow.both(x_s, s, cond)
        stats = geometric_stats(x_s, v_cond, v_uncond, s=s, t=t, backend=self.task.backend)
        embedding = flow.embedding(cond).float()
        real_embedding = embedding if real_cond is cond else flow.embedding(real_cond).float()
        if isinstance(self.schedule, ConvSchedule):
            self.schedule.net.power_iteration()
        with torch.set_grad_enabled(not self.captured):
            omega = self.compiled_weight(x_s, stats, embedding)
        zero, direction = torch.zeros_like(omega), flow.direction(v_cond, v_uncond, omega.detach)
        batch = Paths(s, t, x_t, x_s, real_embedding, embedding, v_cond, v_uncond, stats, omega, direction, zero, zero)
        if self.task.reward is not None and settings.reward_weight > 0 and step >= self.first_schedule_step():
            # The reward depends on the network through one number a sample. Taking that derivative here keeps
            # the user's reward, which may not compile or fit in memory whole, out of the update.
            x1 = self.step_to(1.0, batch, omega)  # Eq. 18
            reward, gradient = reward_and_gradient(self.task, x1, cond, settings.reward_batch_size)
            slope = (1 - s) * dot(gradient, direction)
            return batch._replace(reward=reward, reward_slope=slope)
        return batch

    def weight(self, x_s: Tensor, stats: Tensor, embedding: Tensor) -> Tensor:
        return self.leaves.omega(stats, embedding) if self.leaves else self.schedule.weight(x_s, stats, embedding)

    def omega(self, batch: Paths) -> Tensor:
        """The weights with their gradient. The network runs again only if `draw` kept no history of them."""
        return (
            batch.omega if batch.omega.requires_grad else self.compiled_weight(batch.x_s, batch.stats, batch.embedding)
        )

    def step_to(self, t: Tensor | float, batch: Paths, omega: Tensor) -> Tensor:
        """The guided step, below the public call's checks: a NaN must reach the loop, which names its source."""
        if self.task.flow.adjust is not None:
            return add_scaled(batch.x_s, t - batch.s, self.task.flow.adjusted(batch.v_cond, batch.v_uncond, omega))
        operands = Operands(batch.x_s, batch.v_cond, batch.v_uncond, omega, 0.0, batch.s, t, Convention())
        return backends.step(choose(self.task.backend, batch.x_s), operands)[0]
