"""The state of a run, and one step of it."""

import copy
import math
import typing

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fastguide.runtime import processes
from fastguide.sampling.flow import Cond
from fastguide.schedules import NetworkSchedule
from fastguide.training.batches import step_rng, subset
from fastguide.training.graphs import GraphedUpdate, Update
from fastguide.training.objective import Batch, Objective, Tensors, section
from fastguide.training.rewards import reward_and_gradient


class TrainingDiverged(FloatingPointError):
    """Training met a NaN or an infinity. `schedule` holds the last good weights."""

    def __init__(self, message: str, schedule: NetworkSchedule) -> None:
        super().__init__(message)
        self.schedule = schedule


def _cause(batch: Batch, figures: dict[str, float]) -> str:
    """Where the first field of the batch that is not finite came from, or else the first such figure."""
    fields = typing.get_type_hints(type(batch), include_extras=True)
    for (name, kind), value in zip(fields.items(), batch, strict=True):
        if not value.isfinite().all():
            return getattr(kind, "__metadata__", [name])[0]
    return (
        f"the {next(name for name, value in figures.items() if not math.isfinite(value))} (try a lower learning rate)"
    )


class Trainer:
    def __init__(self, objective: Objective, seed: int, cuda_graph: bool) -> None:
        self.objective, self.seed, objective.captured = objective, seed, cuda_graph
        self.update: Update = GraphedUpdate(objective.update, objective.task.device) if cuda_graph else objective.update
        # The average takes only weights that have passed the check, so it is also the last good state.
        self.average = copy.deepcopy(objective.schedule).requires_grad_(False)
        self.best = copy.deepcopy(self.average)
        self.best_score, self.parameters = -math.inf, list(objective.parameters())

    def start(self) -> None:
        """Begins a new run. The reward is tried at once, since an objective may not need it until much later."""
        task = self.objective.task
        if task.reward is not None and getattr(self.objective.settings, "reward_weight", 1) > 0:
            latents, cond = next(subset(task.dataset, 2, task.device, limit=2))
            rewards, _ = reward_and_gradient(task, latents, cond, self.objective.settings.reward_batch_size)
            if latents.isfinite().all() and not rewards.isfinite().all():
                raise TrainingDiverged("NaN or infinity in the reward, on samples of the dataset", self.result())
        self.objective.calibrate()

    def step(self, step: int, latents: Tensor, cond: Cond) -> dict[str, float]:
        objective, settings = self.objective, self.objective.settings
        for optimiser in objective.optimisers.values():
            optimiser.set_step(step)
        batch = objective.draw(step, latents, cond, step_rng(self.seed, step, 1))
        tensors = self.update(batch, objective.phase(step))

        with torch.no_grad():
            tensors = tensors | {"weight_norm": get_total_norm(self.parameters)}
            figures = dict(zip(tensors, processes.mean(torch.stack(list(tensors.values()))).tolist(), strict=True))
            if not all(map(math.isfinite, figures.values())):
                raise TrainingDiverged(f"NaN or infinity in {_cause(batch, figures)} at step {step + 1}", self.result())
            span = max(1.0, settings.average * (step + 1))  # grows with the run, so the start is soon forgotten
            for mean, current in zip(
                self.average.state_dict().values(), objective.schedule.state_dict().values(), strict=True
            ):
                mean.lerp_(current, 1 / span)
        return {"step": step + 1} | figures

    def offer(self, score: float) -> None:
        """Keeps the current weights if their held-out `score` is the best so far."""
        if score > self.best_score:
            self.best_score = score
            self.best.load_state_dict(self.average.state_dict())

    def result(self) -> NetworkSchedule:
        return self.average if self.best_score == -math.inf else self.best

    def state(self) -> Tensors:
        tensors = self.objective.state() | {"best_score": torch.tensor(self.best_score, dtype=torch.float64)}
        return tensors | self.average.state_dict(prefix="average.") | self.best.state_dict(prefix="best.")

    def load_state(self, tensors: Tensors) -> None:
        self.objective.load_state(tensors)
        self.average.load_state_dict(section(tensors, "average."))
        self.best.load_state_dict(section(tensors, "best."))
        self.best_score = float(tensors["best_score"])
