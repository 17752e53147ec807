"""What the loop asks of an objective, and what it hands one."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fastguide.sampling.flow import Cond, Flow
from fastguide.schedules import LearnedSchedule, NetworkSchedule
from fastguide.training.leaves import Leaves
from fastguide.training.optimiser import Optimiser
from fastguide.training.settings import Settings

Reward = Callable[[Tensor, Any], Tensor]
Features = Callable[[Tensor], Tensor]
Tensors = dict[str, Tensor]

# An objective's batch is a NamedTuple of tensors. A field's type says what to blame for a NaN in it.
Batch = tuple[Tensor, ...]
FromData = Annotated[Tensor, "the dataset's latents"]
FromEmbeddings = Annotated[Tensor, "the embeddings"]
FromBackbone = Annotated[Tensor, "the backbone's velocities"]
FromReward = Annotated[Tensor, "the reward"]
FromFeatures = Annotated[Tensor, "the features"]
FromGradient = Annotated[Tensor, "the gradient of the reward or the features"]


@dataclass(frozen=True)
class Task:
    flow: Flow
    dataset: Dataset[tuple[Tensor, Cond]]
    reward: Reward | None
    features: Features | None
    latent_shape: tuple[int, ...]
    embedding_dim: int
    device: torch.device
    compile: bool
    backend: str
    progress: bool = False  # whether this process shows any

    def compiled[Function: Callable[..., Any]](self, function: Function) -> Function:
        return torch.compile(function, fullgraph=True, dynamic=False) if self.compile else function  # type: ignore[return-value]


def noise_like(latents: Tensor, rng: np.random.Generator) -> Tensor:
    generator = torch.Generator(latents.device).manual_seed(int(rng.integers(2**63)))
    return torch.randn(latents.shape, generator=generator, device=latents.device)


class Objective(nn.Module):
    """A step is `draw`, which calls the user's models eagerly, then `update`, which may be compiled and captured.

    Whatever else must survive a resume is a submodule or a buffer.
    """

    selects_by_reward: ClassVar[bool] = False  # whether the checkpoint with the best held-out reward is the result
    captured = False  # whether `update` is replayed as a CUDA graph, which no autograd history may enter

    def __init__(self, task: Task, settings: Settings, schedule: NetworkSchedule) -> None:
        super().__init__()
        self.task, self.settings, self.schedule = task, settings, schedule.to(task.device)
        betas = settings.beta1, settings.beta2
        boost = schedule.head(), self.boosts()
        self.leaves = Leaves(schedule, math.prod(task.latent_shape)) if isinstance(schedule, LearnedSchedule) else None
        gradients = self.leaves.gradients if self.leaves else None
        self.optimisers = {"schedule": Optimiser(schedule, self.schedule_rate, betas, boost, gradients)}

    @classmethod
    def new_schedule(cls, task: Task, settings: Any) -> NetworkSchedule:
        raise NotImplementedError

    @classmethod
    def items(cls, settings: Any) -> int:
        """How many items of the dataset a step takes."""
        return settings.batch_size

    def boosts(self) -> Tensor:
        """The factor on the learning rate of each weight of the schedule's head.

        The head starts at zero and its inputs are normalised. At one rate for all, the hidden layers saturate to get
        range out of a head that is still tiny, and omega jumps between two values.
        """
        return torch.full_like(self.schedule.head(), self.settings.head_boost)

    def calibrate(self) -> None:
        """Measures what a new run needs to know first. A resumed run has it in its checkpoint."""

    def warmup(self, step: int) -> float:
        return min(1.0, (step + 1) / max(self.settings.warmup_steps, 1))

    def first_schedule_step(self) -> int:
        return 0

    def schedule_rate(self, step: int) -> float:
        rate = self.settings.lr * self.warmup(max(step - self.first_schedule_step(), 0))
        return rate * (1 - step / self.settings.steps) if self.settings.decay else rate

    def draw(self, step: int, latents: Tensor, cond: Cond, rng: np.random.Generator) -> Batch:
        """The inputs of an update, of the same shapes at every step, each after those that it is computed from."""
        raise NotImplementedError

    def phase(self, step: int) -> Hashable:
        """Which variant of the update runs at this step."""
        return None

    def update(self, batch: Any, phase: Any) -> Tensors:
        """Takes the optimisers' steps, without synchronising. Returns 0-d figures to log."""
        raise NotImplementedError

    def state(self) -> Tensors:
        tensors = {f"model.{name}": value for name, value in self.state_dict().items()}
        for name, optimiser in self.optimisers.items():
            tensors |= {f"adam.{name}.{key}": value for key, value in optimiser.state().items()}
        return tensors

    def load_state(self, tensors: Tensors) -> None:
        self.load_state_dict(section(tensors, "model."))
        for name, optimiser in self.optimisers.items():
            optimiser.load_state(section(tensors, f"adam.{name}."))


def section(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
