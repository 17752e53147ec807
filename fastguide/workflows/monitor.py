"""What a pipeline's training run shows while it goes: pictures at each checkpoint, and figures for trackers."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from fastguide.data.cache import EncodedDataset
from fastguide.evaluation.plots import plot_grid, plot_omega
from fastguide.runtime.outputs import in_the_way, is_training_picture
from fastguide.sampling.euler import sample, time_grid
from fastguide.sampling.flow import Cond
from fastguide.schedules import NetworkSchedule
from fastguide.training import batches
from fastguide.training.run_folder import CHECKPOINT_FILE
from fastguide.training.settings import Settings
from fastguide.workflows.backbone import Backbone

log = logging.getLogger(__name__)

PICTURED_PROMPTS = 6


class Trackers:
    def __init__(self, names: Sequence[str], out: Path, device: torch.device) -> None:
        cpu = device.type == "cpu"
        self.accelerator = Accelerator(cpu=cpu, log_with=list(names), project_dir=out) if names else None
        if self.accelerator and len(self.accelerator.log_with) < len(names):
            raise ModuleNotFoundError(f"a tracker is not installed: pip install {' '.join(names)}")

    @contextlib.contextmanager
    def running(self, settings: Settings) -> Iterator[None]:
        """What was logged in the block is flushed however it ends."""
        if self.accelerator:
            self.accelerator.init_trackers("fastguide", dataclasses.asdict(settings))
        try:
            yield
        finally:
            for tracker in self.accelerator.trackers if self.accelerator else ():
                tracker.finish()

    def log(self, figures: dict[str, float]) -> None:
        if self.accelerator:
            self.accelerator.log(figures, step=int(figures["step"]))


def refuse_foreign_pictures(out: Path) -> None:
    """A step is saved before it is drawn, so without a checkpoint no picture is this run's."""
    if os.path.lexists(folder := out / "pictures") and not folder.is_dir():
        raise in_the_way(folder)
    if not (out / CHECKPOINT_FILE).exists() and (found := next(filter(is_training_picture, folder.glob("*")), None)):
        raise in_the_way(found)


@torch.no_grad()
def write_pictures(
    backbone: Backbone,
    data: EncodedDataset,
    negative: Cond,
    settings: Settings,
    schedule: NetworkSchedule,
    out: Path,
    step: int,
) -> None:
    """Samples beside the data and beside constant guidance of their mean weight, and the weights that they got."""
    grid_file, omega_file = paths = [out / f"pictures/{step:06}-{name}.png" for name in ("samples", "omega")]
    if taken := next(filter(os.path.lexists, paths), None):
        log.warning("step %d is not drawn, since %s exists", step, taken)
        return
    latents, cond = next(batches.subset(data, PICTURED_PROMPTS, backbone.device, PICTURED_PROMPTS))
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0)).to(latents.device)
    times = time_grid(settings.sampling_steps, settings.shift)
    options: dict[str, Any] = {"negative": negative, "steps": times, "return_omega": True} | backbone.flow_options()
    samples, weights = sample(backbone.velocity, noise, cond, omega=schedule, **options)
    omega = float(weights.mean())
    constant, _ = sample(backbone.velocity, noise, cond, omega=omega, **options)
    captions = data.cache.captions(cond["caption"])  # type: ignore[index]
    rows = {"data": latents, f"constant {omega:.2g}": constant, "learned": samples}
    images = {name: [backbone.decode(x[None])[0] for x in batch] for name, batch in rows.items()}
    plot_grid(images, captions, grid_file)
    curves = {caption: weights[:, i, None] for i, caption in enumerate(captions)}
    plot_omega(times[:-1], curves, omega_file)
