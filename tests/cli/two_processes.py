"""Runs a command, and leaves each process's last batch and final state in the folder named first."""

import os
import sys
from pathlib import Path

import safetensors.torch

from fastguide.cli import main
from fastguide.training.trainer import Trainer

real_step = Trainer.step


def step(self, number, latents, cond):
    figures = real_step(self, number, latents, cond)
    safetensors.torch.save_file(
        self.state() | {"latents": latents}, Path(sys.argv[1], f"rank{os.environ['RANK']}.safetensors")
    )
    return figures


if __name__ == "__main__":
    Trainer.step = step
    main(sys.argv[2:])
