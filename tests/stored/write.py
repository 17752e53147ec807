"""Writes the fixture of the current format: `python -m tests.stored.write`. A released fixture is never rewritten.

It holds a run of each objective, stopped half way, and a schedule of each kind with the weights that it gave. So that
the archive is small, each long tensor of a real run is overwritten with repeats of its own first elements.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import fastguide as fg
from fastguide.schedules.base import FORMAT_VERSION
from fastguide.training.run_folder import CHECKPOINT_FILE
from tests.gaussians import Gaussians

PERIOD = 97
PROBLEM = Gaussians(count=64)
RUNS = {
    "gan": {"objective": "gan"},
    "gan-conv": {"objective": "gan", "generator": "conv"},
    "mmd-sc": {"objective": "mmd-sc"},
    "mmd-mc": {"objective": "mmd-mc"},
    "rollout": {"objective": "rollout", "probe_size": 8, "sampling_steps": 4},
}
FIXED = {"constant": fg.Constant(2.5), "interval": fg.Interval(3, 0.2, 0.6), "clamp-linear": fg.ClampLinear(2, 0.5)}


def train(name, out, **options):
    common = {"steps": 4, "checkpoint_every": 2, "batch_size": 8, "lr": 1e-3, "warmup_steps": 0}
    return PROBLEM.train(reward=PROBLEM.reward, out=out, **common | RUNS[name] | options)


def weights_of(schedule):
    """[5 steps, 4 samples], from inputs that depend on no random generator."""
    noise = torch.arange(512.0).square().sin().view(4, 2, 8, 8)

    def velocity(x, s, cond):
        return (cond @ noise.flatten(1).flip(1)).view_as(x) - s.view(-1, 1, 1, 1) * x

    options = {"negative": torch.zeros(4), "omega": schedule, "steps": 5, "return_omega": True}
    return fg.sample(velocity, noise, torch.eye(4), **options)[1]


def make_repetitive(path):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    for flat in (tensor.view(-1) for tensor in tensors.values()):
        flat.copy_(flat[torch.arange(len(flat)) % PERIOD])
    path.write_bytes(safetensors.torch.save(tensors, metadata))


def stop_half_way(figures, schedule):
    if figures["step"] == 2:
        raise InterruptedError(schedule)


def write(root):
    for name, schedule in FIXED.items():
        schedule.save(root / "schedules" / name)
    for name in RUNS:
        try:
            train(name, root / "runs" / name, on_step=stop_half_way)
        except InterruptedError as stopped:
            stopped.args[0].save(root / "schedules" / name)
        make_repetitive(root / "runs" / name / CHECKPOINT_FILE)
        make_repetitive(root / "schedules" / name / "schedule.safetensors")
    weights = {folder.name: weights_of(fg.load_schedule(folder)).tolist() for folder in (root / "schedules").iterdir()}
    (root / "weights.json").write_text(json.dumps(weights))


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "x:xz") as tar:
        write(Path(folder))
        tar.add(folder, ".")
