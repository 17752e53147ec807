"""The paper's objective, algorithm 1: a discriminator estimates the density ratio that the schedule then raises."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.schedules import NetworkSchedule
from fastguide.schedules.convnet import ConvNet
from fastguide.training.objective import Task, Tensors
from fastguide.training.one_step import OneStepObjective
from fastguide.training.optimiser import Optimiser
from fastguide.training.settings import GanSettings


class Gan(OneStepObjective):
    settings: GanSettings

    def __init__(self, task: Task, settings: GanSettings, schedule: NetworkSchedule) -> None:
        super().__init__(task, settings, schedule)
        self.critic = ConvNet(task.latent_shape, task.embedding_dim).to(task.device)
        betas = settings.critic_beta1, settings.critic_beta2
        self.optimisers["critic"] = Optimiser(self.critic, lambda step: settings.critic_lr * self.warmup(step), betas)
        self.losses = [task.compiled(loss) for loss in (self.critic_loss, self.r1_penalty, self.generator_loss)]

    def first_schedule_step(self) -> int:
        return int(self.settings.head_start * self.settings.steps)

    def phase(self, step: int) -> tuple[bool, bool]:
        return step % self.settings.r1_every == 0 and self.settings.r1_weight > 0, step >= self.first_schedule_step()

    def critic_loss(self, batch: Tensors) -> Tensor:
        self.critic.power_iteration()
        s, t = batch["s"], batch["t"]
        samples = torch.cat([batch["real"], self.step_to(t, batch, batch["omega"])])
        embeddings = torch.cat([batch["real_embedding"], batch["embedding"]])
        real, fake = self.critic(samples, s.repeat(2), t.repeat(2), embeddings).chunk(2)
        return (F.softplus(-real) + F.softplus(fake)).mean()  # Eq. 12

    def r1_penalty(self, batch: Tensors) -> Tensor:
        def logits(x: Tensor) -> Tensor:
            return self.critic(x, batch["s"], batch["t"], batch["real_embedding"]).sum()

        slope = torch.func.grad(logits)(batch["real"])
        return self.settings.r1_weight / 2 * slope.square().sum() / len(slope)  # Eq. 14

    def generator_loss(self, batch: Tensors) -> Tensor:
        omega, t = self.omega(batch), batch["t"]
        adversarial = -self.critic(self.step_to(t, batch, omega), batch["s"], t, batch["embedding"])  # Eq. 16
        penalty = self.settings.omega_penalty * t**2 * omega**2  # Eq. 17
        return (adversarial + penalty + self.reward_loss(batch, omega)).mean()  # Eq. 20

    def update(self, batch: Tensors, phase: tuple[bool, bool]) -> Tensors:
        with_r1, with_generator = phase
        critic_loss, r1_penalty, generator_loss = self.losses
        figures = {"omega": batch["omega"].mean(), "reward": batch["reward"].mean()}
        loss = figures["critic_loss"] = critic_loss(batch)
        if with_r1:
            figures["r1_penalty"] = r1_penalty(batch)
            loss = loss + self.settings.r1_every * figures["r1_penalty"]  # Eq. 15, whose minus sign is a misprint
        self.optimisers["critic"].descend(loss)
        if with_generator:
            self.critic.requires_grad_(False)  # or a compiled backward pass would compute its gradients too
            figures["generator_loss"] = generator_loss(batch)
            self.critic.requires_grad_(True)
            self.optimisers["schedule"].descend(figures["generator_loss"])
        return {name: value.detach() for name, value in figures.items()}
