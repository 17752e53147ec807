"""Our objective: judge finished samples, and credit each step by what its guidance added. See docs/method.md.

    loss = distance((features(x_1), prompt), real pairs) - eta(k) * reward(x_1)
    d loss / d omega_i = (t_i - s_i) * <d loss / d x_1, delta_i>

The second line leaves out how later steps respond, so the backbone needs no gradient.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.runtime import processes
from fastguide.sampling.euler import time_grid, trajectory
from fastguide.sampling.flow import Cond
from fastguide.schedules import DialSchedule, Interval
from fastguide.schedules.dial import hats
from fastguide.training import held_out
from fastguide.training.distances import Cloud, energy_score, energy_score_and_gradient
from fastguide.training.leaves import Leaves
from fastguide.training.objective import (
    FromBackbone,
    FromData,
    FromEmbeddings,
    FromFeatures,
    FromGradient,
    FromReward,
    Objective,
    Task,
    Tensors,
    noise_like,
)
from fastguide.training.rewards import reward_and_gradient
from fastguide.training.settings import RolloutSettings
from fastguide_kernels.reference.algebra import dot

MAX_REFERENCE_ELEMENTS = 1 << 28  # 1 GiB, which is 1,024 raw latents of 16x128x128
PROMPT_SPREAD = 0.5  # of the prompts in the distance, as a share of the features' spread
# eta counts in the average trade of distance for reward that constant guidance makes. Plus SMALL_ETA, it grows
# geometrically from `least_eta` to its steered value at strength 1: rewards saturate, so gains take ratios.
SMALL_ETA, FIRST_ETA, ETA_LIMITS = 0.02, 2.0, (0.5, 256.0)
STEERING = 0.3
SPAN = 20  # eta at strength 1 is at least this many times that at strength 0
# The window's place learns at this share of the head's rate. At the full rate, a few noisy steps drive its sigmoid to
# one end of the run, where it has no gradient to come back by.
WINDOW_RATE = 0.15
LATE = 0.4  # a probe guides only from here on, since early guidance costs some models alignment


def spread(values: Tensor) -> Tensor:
    return values.var(0).sum().sqrt()


def strength_at(step: int) -> float:
    """An even, low-discrepancy cover of the dial, with a share of the steps at each end."""
    return float(np.clip(-0.25 + 1.4 * (step * 0.6180339887498949 % 1), 0, 1))


def jittered_times(settings: RolloutSettings, rng: np.random.Generator) -> list[float]:
    """The sampler's grid with its inner times moved, so that the network meets every time."""
    count = settings.sampling_steps
    return time_grid([0.0, *(np.arange(1, count) + rng.uniform(-0.5, 0.5)) / count, 1.0], settings.shift)


class Credits(NamedTuple):
    """The K steps that each of B samples may have guided, out of T, and how the loss moves with their weights."""

    data_sum: FromData  # the two sums only trace a NaN to its source
    condition: FromEmbeddings  # [B, E]
    stats: FromBackbone  # [T, B, 5]
    sample_sum: FromBackbone
    reward: FromReward  # [B]
    distance: FromFeatures
    slopes: FromGradient  # [K, B]
    steps: Tensor  # [K, B]
    eta: Tensor
    strength: Tensor


class Rollout(Objective):
    settings: RolloutSettings
    schedule: DialSchedule
    leaves: Leaves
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
        features, embeddings = held_out.real_data(task, settings, max(2, min(settings.reference_size, most)))
        if len(features) < 2:
            raise ValueError("the rollout objective compares distributions: the dataset needs more than one sample")
        self.prompt_scale = PROMPT_SPREAD * spread(features) / spread(F.normalize(embeddings.float())).clamp(min=1e-2)
        self.real = Cloud.of(self.paired(features, embeddings))
        self.register_buffer("scales", features.new_ones(2))
        self.register_buffer("target", features.new_ones(2))
        self.register_buffer("log_eta", features.new_tensor(math.log(FIRST_ETA)))
        self.register_buffer("slope_sizes", features.new_zeros(len(hats(0))))

    def boosts(self) -> Tensor:
        boosts = super().boosts()
        boosts[-len(self.schedule.views()["gate"]) :] *= WINDOW_RATE
        return boosts

    def paired(self, features: Tensor, embeddings: Tensor) -> Tensor:
        """The points that the distance compares. With the prompt in them, one class cannot stand in for another."""
        return torch.cat([features, self.prompt_scale * F.normalize(embeddings.float())], dim=1)

    def calibrate(self) -> None:
        """Measures both terms in units of how far constant guidance moves them, whatever their own units are."""
        if self.task.reward is None:
            return
        settings, strong = self.settings, self.settings.strong_omega
        weights = (0.0, strong / 3, strong, Interval(strong, time_grid([LATE, 1], settings.shift)[0], 1))
        probes = [held_out.outcomes(self.task, settings, omega, settings.probe_size) for omega in weights]
        width = probes[0][1].shape[1]  # of the features, without the prompts
        real = Cloud.of(self.real.points[:, :width] + self.real.centre[:, :width])
        distances = torch.stack([energy_score(ours, real) for _, ours in probes])  # only their differences count
        rewards = torch.stack([reward for reward, _ in probes])
        means = rewards.mean(1)
        self.scales = torch.stack([values.max() - values.min() for values in (distances, means)]).clamp(min=1e-12)
        best = rewards[means.argmax()]
        self.target = torch.stack([best.mean(), best.std() / math.sqrt(settings.batch_size) + 0.01 * self.scales[1]])

    def eta(self, k: float) -> Tensor:
        """The reward's weight at strength k."""
        low = SMALL_ETA + self.settings.least_eta
        return low * ((SMALL_ETA + self.log_eta.exp()) / low) ** k - SMALL_ETA

    def steer(self, step: int, rewards: Tensor) -> None:
        """Raises eta while strength 1 falls short of strong guidance, and lowers it when it overshoots."""
        shortfall = (self.target[0] - processes.mean(rewards.mean())) / self.target[1]
        rate = STEERING * (1 - step / self.settings.steps)
        limits = max(ETA_LIMITS[0], SPAN * self.settings.least_eta), ETA_LIMITS[1]
        self.log_eta.add_(rate * shortfall.clamp(-1, 1)).clamp_(*map(math.log, limits))

    def levelled(self, slopes: Tensor, k: float) -> Tensor:
        """`slopes` over their usual size at this strength, so that no part of the dial drowns another."""
        size, near = processes.mean(slopes.square().mean().sqrt()), slopes.new_tensor(hats(k))
        self.slope_sizes.copy_(torch.where(self.slope_sizes > 0, self.slope_sizes.lerp(size, 0.1 * near), size))
        return slopes / (near @ self.slope_sizes).maximum(size / 3).clamp(min=1e-30)

    @torch.no_grad()
    def draw(self, step: int, latents: Tensor, cond: Cond, rng: np.random.Generator) -> Credits:
        task, flow, k = self.task, self.task.flow, strength_at(step)
        embedding = flow.embedding(cond)
        bound, noise = self.schedule.at_strength(k).bind(embedding), noise_like(latents, rng)
        times = jittered_times(self.settings, rng)
        stats, directions = noise.new_zeros(len(times) - 1, len(noise), 5), {}
        for i, taken in enumerate(trajectory(flow, noise, cond, bound, times, backend=task.backend, with_stats=True)):
            if taken.stats is not None:
                stats[i] = taken.stats
                omega = functools.partial(bound.weight, taken.x, taken.stats)
                directions[i] = flow.direction(taken.v_cond, taken.v_uncond, omega)

        distance = noise.new_zeros(())

        def cost_gradient(features: Tensor) -> Tensor:
            score, gradient = energy_score_and_gradient(self.paired(features, embedding), self.real)
            distance.copy_(score)
            return gradient[:, : features.shape[1]] * (len(features) / self.scales[0])

        eta, size = self.eta(k), self.settings.reward_batch_size
        weight = eta / self.scales[1] if k or self.settings.least_eta else 0.0
        rewards, gradient = reward_and_gradient(task, taken.x_next, cond, size, weight, cost_gradient)
        if k == 1 and task.reward is not None:
            self.steer(step, rewards)
        slopes = torch.zeros_like(stats[..., 0])
        for i, direction in directions.items():
            slopes[i] = (times[i] - times[i + 1]) * dot(gradient, direction)
        # Only the steps in each sample's window have a slope. A jittered grid fits at most this many into one.
        most = min(len(stats), math.ceil(self.settings.window * len(stats)) + 1)
        steps = slopes.abs().topk(most, dim=0).indices
        return Credits(
            data_sum=latents.sum(),
            condition=bound.condition,
            stats=stats,
            sample_sum=taken.x_next.sum(),
            reward=rewards,
            distance=distance,
            slopes=self.levelled(slopes.gather(0, steps), k),
            steps=steps,
            eta=eta,
            strength=torch.full_like(eta, k),
        )

    def loss(self, batch: Credits) -> tuple[Tensor, Tensor]:
        """A stand-in with the gradient of the loss, and the mean weight, from one pass over all guided steps."""
        steps = batch.steps[..., None]
        times = batch.stats[:, 0], (steps == torch.arange(len(batch.stats), device=steps.device)).float()
        omega, guided = (
            self.leaves.omega(batch.stats.take_along_dim(steps, 0), batch.condition, times),
            batch.slopes != 0,
        )
        return (omega * batch.slopes).mean(), (omega.detach() * guided).sum() / guided.sum().clamp(min=1)

    def update(self, batch: Credits, phase: None) -> Tensors:
        loss, omega = self.compiled_loss(batch)
        self.optimisers["schedule"].descend(loss)
        return {
            "omega": omega,
            "reward": batch.reward.mean(),
            "energy_score": batch.distance,
            "eta": batch.eta,
            "strength": batch.strength,
        }
