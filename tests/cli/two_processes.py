"""Runs a command under `accelerate launch`, with cheap metrics, and keeps each process's last batch and state."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

from fastguide.cli import main
from fastguide.data.images import as_bytes
from fastguide.evaluation.metrics import LOADERS, Metric
from fastguide.training.trainer import Trainer

MEASURED = []


def colours(images, captions):
    MEASURED.extend(images)
    return as_bytes(images).mean((2, 3), dtype=torch.float32) / 255


STAND_INS = {"dinov2": lambda *_: Metric(colours), "clip": lambda *_: Metric(lambda *batch: colours(*batch)[:, 0])}


def launch(folder, *arguments):
    """`--multi_gpu` is what makes accelerate start several processes. With no GPU in sight they join over gloo."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", port]
    command = [sys.executable, *launcher, "-m", "tests.cli.two_processes", folder, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run(list(map(str, command)), check=True, env=environment, timeout=300, cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    real_step = Trainer.step

    def step(self, number, latents, cond):
        figures = real_step(self, number, latents, cond)
        path = Path(sys.argv[1], f"rank{os.environ['RANK']}.safetensors")
        safetensors.torch.save_file(self.state() | {"latents": latents}, path)
        return figures

    Trainer.step = step
    LOADERS.update(STAND_INS)
    main(sys.argv[2:])
