"""The one training loop. It knows objectives only through `Objective`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from fastguide.runtime import processes
from fastguide.runtime.files import StrPath
from fastguide.runtime.interrupts import deferred_signals, stop_for
from fastguide.sampling.flow import Adjust, Cond, Embed, Flow, Velocity, map_cond
from fastguide.schedules import NetworkSchedule, Provenance
from fastguide.training import batches
from fastguide.training.behaviour import observe
from fastguide.training.gan import Gan
from fastguide.training.held_out import mean_reward
from fastguide.training.mmd import MarginalConsistency, SelfConsistency
from fastguide.training.objective import Features, Objective, Reward, Task
from fastguide.training.rollout import Rollout
from fastguide.training.run_folder import RunFolder
from fastguide.training.settings import Settings, choose_objective, make_settings
from fastguide.training.trainer import Trainer, TrainingDiverged

IMPLEMENTATIONS: dict[str, type[Objective]] = {
    "gan": Gan,
    "mmd-sc": SelfConsistency,
    "mmd-mc": MarginalConsistency,
    "rollout": Rollout,
}


def _default_device(velocity: Velocity, negative: Cond) -> torch.device:
    tensors = [*velocity.parameters(), *velocity.buffers()] if isinstance(velocity, nn.Module) else []
    tensors += negative.values() if isinstance(negative, dict) else [negative]
    return getattr(tensors[0], "device", torch.device("cpu"))


def make_task(flow: Flow, dataset: Any, device: torch.device, **rest: Any) -> Task:
    if not hasattr(dataset, "__len__") or len(dataset) == 0:
        raise ValueError("the dataset is empty, or has no length: pass a map-style dataset of (latent, cond) pairs")
    latents, cond = next(batches.load(dataset, [[0]], device))
    flow.check(cond, 1)
    flow = dataclasses.replace(flow, negative=map_cond(lambda value: value.to(device), flow.negative))
    width = flow.embedding(cond).shape[1]
    return Task(flow, dataset, latent_shape=tuple(latents.shape[1:]), embedding_dim=width, device=device, **rest)


def make_objective(name: str, task: Task, settings: Settings, seed: int) -> Objective:
    with torch.random.fork_rng(devices=[]):  # the same start in every process, and the caller's stream is left alone
        torch.default_generator.manual_seed(seed)
        kind = IMPLEMENTATIONS[name]
        return kind(task, settings, kind.new_schedule(task, settings))


def samples_used(objective: str, settings: Settings) -> int:
    """How many items of a data set a run can read. More would never be drawn."""
    drawn = settings.steps * IMPLEMENTATIONS[objective].items(settings) * processes.count()
    return max(drawn, *(getattr(settings, name, 0) for name in ("reference_size", "probe_size")))


def _steps(
    trainer: Trainer, done: int, judge: Task | None, folder: RunFolder | None, signals: list[int]
) -> Iterator[dict[str, float]]:
    """Takes the remaining steps and keeps `folder` up to date. `judge` is the task on held-out data."""
    objective, task, settings = trainer.objective, trainer.objective.task, trainer.objective.settings
    steps, size = range(done, settings.steps), objective.items(settings)
    data = batches.random_batches(task.dataset, size, trainer.seed, steps, task.device)
    for step, (latents, cond) in zip(steps, data, strict=True):
        try:
            figures = trainer.step(step, latents, cond)
        except TrainingDiverged as error:
            if folder:
                error.schedule.save(folder.path)
                error.args = (f"{error}; the last good schedule is in {folder.path}",)
            raise
        due = (step + 1) % settings.checkpoint_every == 0 or step + 1 == settings.steps
        if due and judge and objective.selects_by_reward:
            figures["held_out_reward"] = mean_reward(judge, settings, trainer.average)
            trainer.offer(figures["held_out_reward"])
        stop = [number for received in processes.gather(signals) for number in received]
        if folder:
            folder.log(figures)
            if due or stop or folder.overdue():
                folder.save(step + 1, trainer.state())
        if stop:
            processes.wait()  # once any process has ended, the launcher kills the rest
            stop_for(stop, f"step {step + 1} is saved: go on with --resume")
        yield figures


@torch.enable_grad()
def train(
    velocity: Velocity,
    dataset: Any,
    *,
    negative: Cond,
    reward: Reward | None = None,
    features: Features | None = None,
    embed: Embed | None = None,
    adjust: Adjust | None = None,
    held_out: Any = None,
    objective: str | None = None,
    preset: str | None = None,
    compile: bool = False,
    cuda_graph: bool | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    backend: str = "auto",
    out: StrPath | None = None,
    resume: bool = False,
    provenance: Provenance | None = None,
    on_step: Callable[[dict[str, float], NetworkSchedule], None] | None = None,
    progress: bool = True,
    **changes: Any,
) -> NetworkSchedule:
    """Learns a guidance schedule for a frozen flow model.

    Args:
        velocity: `velocity(x, s, cond)`, with `s` a [B] tensor that is 0 at noise and 1 at data.
        dataset: A map-style dataset of `(latent, cond)`.
        negative: One cond, without a batch dimension, to guide away from.
        reward: `reward(x1, cond) -> [B]`, differentiable in `x1`. Higher is better.
        features: `features(x1) -> [B, D]`, the space in which the rollout objective measures the distance to the data.
        embed: Gives the [B, E] embedding of a batch of conds, if that is not the cond itself.
        adjust: `adjust(guided, v_cond)`, for a model that changes its guided velocity, as Qwen-Image does.
        held_out: A dataset. The paper's objectives then return the checkpoint with the best mean reward on it.
        objective: "rollout" (ours, and the default), "gan" (the paper's, and a preset's), "mmd-sc" or "mmd-mc".
        preset: "paper" or "paper-xs", the two columns of table 16.
        compile: Compile the losses with `torch.compile`. On a GPU that includes R1, and implies `cuda_graph`.
        cuda_graph: Whether to replay each update, optimisers included, as a CUDA graph.
        device: Where to train. By default where `velocity` is, if it is a module, or else where `negative` is.
        backend: As in `guided_euler_step`.
        out, resume: A folder for checkpoints, the log and the schedule, and whether to go on with the run in it.
            After Ctrl-C or SIGTERM, the step is finished and saved there.
        provenance: The backbone and negative prompt to record in the schedule.
        on_step: Called in the first process with each step's figures and the schedule so far.
        changes: Any field of the objective's settings, such as `steps=` or `lr=`.

    Raises:
        TrainingDiverged: On a NaN or an infinity. It names the source, and carries the last good schedule.
    """
    objective = choose_objective(objective, preset)
    settings = make_settings(objective, preset, **changes)
    device = processes.join(_default_device(velocity, negative) if device is None else torch.device(device))
    if cuda_graph is None:
        cuda_graph = compile and device.type == "cuda"
    if cuda_graph and device.type != "cuda":
        raise ValueError(f"cuda_graph needs a GPU, but training is on {device}")
    if resume and out is None:
        raise ValueError("resume needs out=, the folder of the run")
    flow = Flow(velocity, negative, embed, adjust)
    progress = progress and processes.rank() == 0
    task = make_task(
        flow, dataset, device, reward=reward, features=features, compile=compile, backend=backend, progress=progress
    )

    if held_out is not None and (reward is None or not len(held_out)):
        raise ValueError("held_out chooses a checkpoint by its reward: pass reward= and a dataset that is not empty")
    judge = None if held_out is None else dataclasses.replace(task, dataset=held_out)

    provenance = provenance or Provenance()
    record = {"objective": objective, "seed": seed, "processes": processes.count(), "samples": len(dataset)}
    record |= {"rewarded": reward is not None} | provenance.training | dataclasses.asdict(settings)
    provenance = dataclasses.replace(provenance, latent_shape=list(task.latent_shape), training=record)
    facts = {name: value for name, value in dataclasses.asdict(provenance).items() if name != "training"}
    look = functools.partial(observe, task, held_out, settings.reward_batch_size)
    folder = None if out is None else RunFolder(out, record | facts | {"embedding_dim": task.embedding_dim}, look)

    with contextlib.closing(folder) if folder else contextlib.nullcontext():
        done, state = processes.on_first(lambda: folder.open(resume)) if folder else (0, {})
        trainer = Trainer(make_objective(objective, task, settings, seed), seed, cuda_graph)
        trainer.average.provenance = trainer.best.provenance = provenance
        if state:
            trainer.load_state(state)
        else:
            trainer.start()
        first = processes.rank() == 0
        bar = tqdm(desc=objective, total=settings.steps, initial=done, disable=not progress, mininterval=1)
        with bar, deferred_signals(folder is not None) as signals:
            for figures in _steps(trainer, done, judge, folder if first else None, signals):
                if on_step and first:
                    on_step(figures, trainer.average)
                bar.set_postfix({name: figures[name] for name in ("omega", "reward")}, refresh=False)
                bar.update()
            if folder:
                processes.on_first(lambda: trainer.result().save(folder.path))
        if signals:
            stop_for(signals, f"the finished schedule is in {out}")
    return trainer.result()
