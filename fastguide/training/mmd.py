"""The paper's learned baselines (Galashov et al. 2026): the energy kernel in place of a discriminator."""

from torch import Tensor

from fastguide.sampling.flow import Cond, map_cond
from fastguide.schedules import NetworkSchedule
from fastguide.training.distances import energy_score
from fastguide.training.objective import Task, Tensors
from fastguide.training.one_step import OneStepObjective
from fastguide.training.settings import MmdSettings


class MarginalConsistency(OneStepObjective):
    """Eq. 9: each cloud of guided particles against a cloud of real ones, all from images of their own."""

    settings: MmdSettings

    def __init__(self, task: Task, settings: MmdSettings, schedule: NetworkSchedule) -> None:
        super().__init__(task, settings, schedule)
        self.compiled_loss = task.compiled(self.loss)

    def group_size(self) -> int:
        return min(self.settings.particles, self.settings.batch_size)

    def loss(self, batch: Tensors) -> Tensor:
        omega = self.omega(batch)
        clouds = len(omega) // self.group_size(), self.group_size(), -1
        fake = self.step_to(batch["t"], batch, omega)
        distance = energy_score(fake.reshape(clouds), batch["real"].reshape(clouds), self.settings.exponent)
        return distance.mean() + self.reward_loss(batch, omega).mean()

    def update(self, batch: Tensors, phase: None) -> Tensors:
        loss = self.compiled_loss(batch)
        self.optimisers["schedule"].descend(loss)
        return {"omega": batch["omega"].mean(), "reward": batch["reward"].mean(), "loss": loss.detach()}


class SelfConsistency(MarginalConsistency):
    """The stronger condition: both clouds are noised from one image."""

    batches = 1

    def pair_up(self, latents: Tensor, cond: Cond) -> tuple[tuple[Tensor, Cond], tuple[Tensor, Cond]]:
        def spread(value: Tensor) -> Tensor:
            return value[:: self.group_size()].repeat_interleave(self.group_size(), dim=0)

        pair = spread(latents), map_cond(spread, cond)
        return pair, pair
