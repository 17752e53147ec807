"""An objective on the Gaussian problem, outside the loop."""

import torch

from fastguide.sampling.flow import Flow
from fastguide.training import batches
from fastguide.training.loop import make_objective, make_task
from fastguide.training.settings import make_settings
from tests.gaussians import Gaussians

PROBLEM = Gaussians()


def make(name, compile=False, device="cpu", reward=PROBLEM.reward, features=None, **changes):
    flow, device = Flow(PROBLEM.velocity, PROBLEM.negative), torch.device(device)
    task = make_task(flow, PROBLEM.dataset, device, reward=reward, features=features, compile=compile, backend="auto")
    objective = make_objective(
        name,
        task,
        make_settings(name, **{"batch_size": 8} | ({"head_start": 0.0} if name == "gan" else {}) | changes),
        seed=0,
    )
    objective.calibrate()
    generator = torch.Generator().manual_seed(0)
    for weights in objective.schedule.parameters():  # a new network's head is zero, which would hide most gradients
        weights.detach().add_(0.02 * torch.randn(weights.shape, generator=generator).to(device))
    return objective


def draw(objective, step=0):
    size, task = objective.items(objective.settings), objective.task
    latents, cond = next(batches.random_batches(task.dataset, size, 0, range(step, step + 1), task.device))
    return objective.draw(step, latents, cond, batches.step_rng(0, step, 1))


def gradient(objective, loss):
    """With respect to the schedule's flat weights."""
    return objective.optimisers["schedule"].gradients(loss)[0].clone()
