"""The command line. It parses and prints, and imports torch only once a command runs."""

import os
import re
from typing import Any

import click

from fastguide.cli.calibrate import calibrate
from fastguide.cli.demo import demo
from fastguide.cli.evaluate import evaluate
from fastguide.cli.sample import sample
from fastguide.cli.score import score
from fastguide.cli.train import train

EXPECTED_ERRORS = (ValueError, TypeError, OSError, FloatingPointError, ModuleNotFoundError)
# What torch says on CUDA, XPU and MPS, and on a CPU. The last two raise a plain RuntimeError.
OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")
_PIPELINE_ADVICE = "lower --batch-size or --resolution, or pass --offload models or --offload layers"
MEMORY_ADVICE = {
    "train": "lower --reward-batch-size or pass --offload layers, and --resume; or lower --batch-size or --resolution",
    "calibrate": _PIPELINE_ADVICE,
    "sample": _PIPELINE_ADVICE,
    "eval": _PIPELINE_ADVICE,
    "score": "lower --batch-size, or take fewer --metrics at a time",
}


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            raise click.ClickException(": ".join(["interrupted", *interrupt.args])) from None
        except Exception as error:
            if os.environ.get("FASTGUIDE_TRACEBACK"):
                raise
            if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error))):
                advice = MEMORY_ADVICE.get(ctx.invoked_subcommand or "", "close other programs")
                raise click.ClickException(f"out of memory: {advice}") from error
            if isinstance(error, EXPECTED_ERRORS):
                raise click.ClickException(" ".join(str(error).split())) from error
            raise


@click.group(
    cls=Commands, commands=[demo, calibrate, train, sample, score, evaluate], context_settings={"show_default": True}
)
def main() -> None:
    """Fast classifier-free guidance, plans that skip model passes, and learned guidance schedules."""
