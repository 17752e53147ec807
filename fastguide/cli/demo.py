from pathlib import Path

import click

from fastguide.runtime.extras import require
from fastguide.runtime.files import prepare_folder
from fastguide.runtime.outputs import own_files
from fastguide.training.settings import DEFAULT_OBJECTIVE, OBJECTIVES

FILES = ("schedule.json", "schedule.safetensors", "samples.png", "omega.png")


@click.command()
@click.option("--out", type=Path, default="runs/demo", help="Folder for the schedule and the pictures.")
@click.option("--compile", is_flag=True, help="Compile the training step.")
@click.option("--objective", type=click.Choice(list(OBJECTIVES)), default=DEFAULT_OBJECTIVE)
def demo(out: Path, compile: bool, objective: str) -> None:
    """The whole method on scikit-learn's digits, with no download."""
    require("demo")
    prepare_folder(out)
    from fastguide.demo.digits import digits_testbed, run_demo

    with own_files(out, FILES):
        verdicts = run_demo(digits_testbed(), out, compile=compile, objective=objective)
    click.echo(f"\n{'schedule':<28}{'accuracy':>10}{'distance':>10}{'backbone rows':>15}")
    for name, (accuracy, distance, rows) in verdicts.items():
        click.echo(f"{name:<28}{accuracy:>10.1%}{distance:>10.3f}{rows:>15.0%}")
    click.echo("\nA second classifier judges both. Distance is Frechet's, to held-out digits: lower is better.")
    click.echo(f"The schedule, samples.png and omega.png are in {out}.")
