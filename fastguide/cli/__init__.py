"""The command line. It parses and prints, and imports torch only once a command runs."""

import os
from typing import Any

import click

from fastguide.cli.demo import demo
from fastguide.cli.evaluate import evaluate
from fastguide.cli.sample import sample
from fastguide.cli.score import score
from fastguide.cli.train import train

EXPECTED_ERRORS = (ValueError, TypeError, OSError, FloatingPointError, ModuleNotFoundError)


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            raise click.ClickException(": ".join(["interrupted", *interrupt.args])) from None
        except EXPECTED_ERRORS as error:
            if os.environ.get("FASTGUIDE_TRACEBACK"):
                raise
            raise click.ClickException(" ".join(str(error).split())) from error


@click.group(cls=Commands, commands=[demo, train, sample, score, evaluate], context_settings={"show_default": True})
def main() -> None:
    """Fast classifier-free guidance, and schedules that learn how much of it to use."""
