"""The paper's objective, algorithm 1: a discriminator estimates the density ratio that the schedule then raises."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.schedules import NetworkSchedule
from fastguide.schedules.convnet import ConvNet, Filter
from fastguide.training.objective import Task, Tensors
from fastguide.training.one_step import OneStepObjective, Paths
from fastguide.training.optimiser import Optimiser
from fastguide.training.settings import GanSettings


class Gan(OneStepObjective):
    settings: GanSettings

    def __init__(self, task: Task, settings: GanSettings, schedule: NetworkSchedule) -> None:
        super().__init__(task, settings, schedule)
        self.critic = ConvNet(task.latent_shape, task.embedding_dim).to(task.device)
        betas = settings.critic_beta1, settings.critic_beta2
        self.optimisers["critic"] = Optimiser(self.critic, lambda step: settings.critic_lr * self.warmup(step), betas)
        self.compiled_inputs = task.compiled(self.critic_inputs)
        self.compiled_logits = task.compiled(self.critic.logits)
        self.compiled_generator_loss = task.compiled(self.generator_loss)
        # On a CPU, R1 is nearly all convolutions: compiling it would nearly double the wait, and it runs no faster.
        self.compiled_r1 = self.logits_and_r1 if task.device.type == "cpu" else task.compiled(self.logits_and_r1)

    def first_schedule_step(self) -> int:
        return int(self.settings.head_start * self.settings.steps)

    def phase(self, step: int) -> tuple[bool, bool]:
        return step % self.settings.r1_every == 0 and self.settings.r1_weight > 0, step >= self.first_schedule_step()

    def critic_inputs(self, batch: Paths) -> tuple[Tensor, list[Filter], tuple[Tensor, ...]]:
        """The guided samples, the discriminator's filters, and its contexts for the real and the guided samples."""
        self.critic.power_iteration()
        embeddings = torch.cat([batch.real_embedding, batch.embedding])
        contexts = self.critic.context_of(batch.s.repeat(2), batch.t.repeat(2), embeddings).chunk(2)
        return self.step_to(batch.t, batch, batch.omega), self.critic.filters(), contexts

    def logits_and_r1(self, real: Tensor, filters: list[Filter], context: Tensor) -> tuple[Tensor, Tensor]:
        def total(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.critic.logits(x, filters, context)
            return logits.sum(), logits

        slope, logits = torch.func.grad(total, has_aux=True)(real)
        return logits, self.settings.r1_weight / 2 * slope.square().sum() / len(slope)  # Eq. 14

    def critic_losses(self, batch: Paths, with_r1: bool) -> Tensors:
        guided, filters, (real_context, guided_context) = self.compiled_inputs(
            batch._replace(omega=batch.omega.detach())
        )
        fake, penalty = self.compiled_logits(guided, filters, guided_context), {}
        if with_r1:
            real, penalty["r1_penalty"] = self.compiled_r1(batch.real, filters, real_context)
        else:
            real = self.compiled_logits(batch.real, filters, real_context)
        return {"critic_loss": (F.softplus(-real) + F.softplus(fake)).mean()} | penalty  # Eq. 12

    def generator_loss(self, batch: Paths, omega: Tensor) -> Tensor:
        adversarial = -self.critic(self.step_to(batch.t, batch, omega), batch.s, batch.t, batch.embedding)  # Eq. 16
        penalty = self.settings.omega_penalty * batch.t**2 * omega**2  # Eq. 17
        reward = batch.reward + batch.reward_slope * (omega - omega.detach())  # Eq. 19, in value and in gradient
        return (adversarial + penalty - self.settings.reward_weight * reward).mean()  # Eq. 20

    def update(self, batch: Paths, phase: tuple[bool, bool]) -> Tensors:
        with_r1, with_generator = phase
        figures = {"omega": batch.omega.mean(), "reward": batch.reward.mean()} | self.critic_losses(batch, with_r1)
        loss = figures["critic_loss"]
        if with_r1:
            loss = loss + self.settings.r1_every * figures["r1_penalty"]  # Eq. 15, whose minus sign is a misprint
        self.optimisers["critic"].descend(loss)
        if with_generator:
            self.critic.requires_grad_(False)  # or a compiled backward pass would compute its gradients too
            figures["generator_loss"] = self.compiled_generator_loss(batch, self.omega(batch))
            self.critic.requires_grad_(True)
            self.optimisers["schedule"].descend(figures["generator_loss"])
        return {name: value.detach() for name, value in figures.items()}
