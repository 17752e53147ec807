"""Our objective: judge finished samples, and credit each step by what its guidance added. See docs/method.md.

    loss = distance(features(x_1), real features) - eta(k) * reward(x_1)
    d loss / d omega_i = (t_i - s_i) * <d loss / d x_1, delta_i>

The second line leaves out how later steps respond, so the backbone needs no gradient.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fastguide.flow import Cond
from fastguide.sampling import time_grid, trajectory
from fastguide.schedules import DialSchedule
from fastguide.schedules.dial import hats
from fastguide.step import geometric_stats
from fastguide.training import held_out, processes
from fastguide.training.distances import energy_distance, energy_score
from fastguide.training.objective import Objective, Task, Tensors, noise_like
from fastguide.training.rewards import features_of, reward_and_gradient
from fastguide.training.settings import RolloutSettings
from fastguide_kernels.twin.algebra import dot

MAX_REFERENCE_ELEMENTS = 1 << 28  # 1 GiB, which is 1,024 raw latents of 16x128x128
# eta rises by this factor over the dial. Rewards saturate, so equal gains take equal ratios.
ETA_RANGE = 30.0
# eta at strength 1, where 1 is the average trade of distance for reward that constant guidance makes.
FIRST_ETA, ETA_LIMITS = 4.0, (1.0, 256.0)
STEERING = 0.15


def strength_at(step: int) -> float:
    """An even, low-discrepancy cover of the dial, with a share of the steps at each end."""
    return float(np.clip(-0.15 + 1.4 * (step * 0.6180339887498949 % 1), 0, 1))


def jittered_times(settings: RolloutSettings, rng: np.random.Generator) -> list[float]:
    """The sampler's grid with its inner times moved, so that the network meets every time."""
    count = settings.sampling_steps
    return time_grid([0.0, *(np.arange(1, count) + rng.uniform(-0.5, 0.5)) / count, 1.0], settings.shift)


class Rollout(Objective):
    settings: RolloutSettings
    schedule: DialSchedule
    scales: Tensor  # of the distance and of the reward
    target: Tensor  # the reward that strength 1 must reach, and how much a batch's mean varies around it
    log_eta: Tensor
    slope_sizes: Tensor  # a running size of the gradient at each knot of the dial

    @classmethod
    def new_schedule(cls, task: Task, settings: RolloutSettings) -> DialSchedule:
        options = {"sees_state": settings.sees_state, "initial_omega": settings.initial_omega}
        return DialSchedule(task.embedding_dim, window=settings.window, shift=settings.shift, **options)  # type: ignore[arg-type]

    def __init__(self, task: Task, settings: RolloutSettings, schedule: DialSchedule) -> None:
        super().__init__(task, settings, schedule)
        self.compiled_loss = task.compiled(self.loss)
        most = settings.reference_size if task.features else MAX_REFERENCE_ELEMENTS // math.prod(task.latent_shape)
        self.real = held_out.real_features(task, settings, max(2, min(settings.reference_size, most)))
        self.register_buffer("log_eta", torch.tensor(math.log(FIRST_ETA), device=task.device))
        self.register_buffer("slope_sizes", torch.zeros(len(hats(0)), device=task.device))
        self.calibrate()

    def calibrate(self) -> None:
        """Measures both terms in units of how far constant guidance moves them, whatever their own units are."""
        scales, target = self.real.new_ones(2), self.real.new_ones(2)
        if self.task.reward is not None:
            weights = (0.0, self.settings.strong_omega / 3, self.settings.strong_omega)
            probes = [held_out.outcomes(self.task, self.settings, omega, self.settings.probe_size) for omega in weights]
            distances = torch.stack([energy_distance(features, self.real) for _, features in probes])
            rewards = torch.stack([reward for reward, _ in probes])
            means = rewards.mean(1)
            scales = torch.stack([values.max() - values.min() for values in (distances, means)]).clamp(min=1e-12)
            best = rewards[means.argmax()]
            target = torch.stack([best.mean(), best.std() / math.sqrt(self.settings.batch_size) + 0.01 * scales[1]])
        self.register_buffer("scales", scales)
        self.register_buffer("target", target)

    def steer(self, rewards: Tensor) -> None:
        """Raises eta while strength 1 falls short of strong constant guidance, and lowers it when it overshoots."""
        shortfall = (self.target[0] - processes.mean(rewards.mean())) / self.target[1]
        self.log_eta.add_(STEERING * shortfall.clamp(-1, 1)).clamp_(*map(math.log, ETA_LIMITS))

    def levelled(self, slopes: Tensor, k: float) -> Tensor:
        """`slopes` over their usual size at this strength, so that no part of the dial drowns another."""
        size, near = processes.mean(slopes.square().mean().sqrt()), slopes.new_tensor(hats(k))
        self.slope_sizes.copy_(torch.where(self.slope_sizes > 0, self.slope_sizes.lerp(size, 0.1 * near), size))
        return slopes / (near @ self.slope_sizes).maximum(size / 3).clamp(min=1e-30)

    @torch.no_grad()
    def draw(self, step: int, latents: Tensor, cond: Cond, rng: np.random.Generator) -> Tensors:
        task, size, k = self.task, self.settings.reward_batch_size, strength_at(step)
        bound = self.schedule.at_strength(k).bind(task.flow.embedding(cond))
        stats, moves = [], []
        for taken in trajectory(
            task.flow, noise_like(latents, rng), cond, bound, jittered_times(self.settings, rng), backend=task.backend
        ):
            stats.append(
                geometric_stats(taken.x, taken.v_cond, taken.v_uncond, s=taken.s, t=taken.t, backend=task.backend)
            )
            omega = bound.weight(taken.x, stats[-1]) if task.flow.adjust else stats[-1][:, 0]
            moves.append((taken.t - taken.s) * task.flow.direction(taken.v_cond, taken.v_uncond, omega))

        features = features_of(task, taken.x_next, size)
        with torch.enable_grad():
            distance = energy_score(features.requires_grad_(), self.real)
            pull = -torch.autograd.grad(distance, features)[0] * len(features) / self.scales[0]
        eta = self.log_eta.exp() * (ETA_RANGE**k - 1) / (ETA_RANGE - 1)
        rewards, gradient = reward_and_gradient(task, taken.x_next, cond, size, eta / self.scales[1], pull)
        if k == 1 and task.reward is not None:
            self.steer(rewards)
        return {
            "real": latents,
            "embedding": bound.condition,
            "stats": torch.stack(stats),
            "reward": rewards,
            "features": features.detach().sum(1),
            "reward_slope": self.levelled(-torch.stack([dot(gradient, move) for move in moves]), k),
            "figures": torch.stack([distance.detach(), eta, eta.new_tensor(k)]),
        }

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        """A stand-in with the gradient of the loss, from one pass of the network over all steps."""
        stats = batch["stats"]
        omega = self.schedule(
            stats.flatten(0, 1), batch["embedding"].repeat(len(stats), 1), math.prod(self.task.latent_shape)
        )
        return (omega * batch["reward_slope"].flatten()).mean(), omega.detach().mean()

    def update(self, batch: Tensors, phase: None) -> Tensors:
        loss, omega = self.compiled_loss(batch)
        self.optimisers["schedule"].descend(loss)
        distance, eta, strength = batch["figures"]
        return {
            "omega": omega,
            "reward": batch["reward"].mean(),
            "energy_score": distance,
            "eta": eta,
            "strength": strength,
        }
