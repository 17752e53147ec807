from pathlib import Path

import click

from fastguide.runtime.extras import require
from fastguide.runtime.files import prepare_folder
from fastguide.runtime.outputs import own_files
from fastguide.training.settings import DEFAULT_OBJECTIVE, OBJECTIVES

FILES = (
    "schedule.json",
    "schedule.safetensors",
    "samples.png",
    "omega.png",
    "plan.json",
    "plan.safetensors",
    "plan.png",
)


@click.command()
@click.option("--out", type=Path, default="runs/demo", help="Folder for the schedule, the plan and the pictures.")
@click.option("--compile", is_flag=True, help="Compile the training step.")
@click.option("--objective", type=click.Choice(list(OBJECTIVES)), default=DEFAULT_OBJECTIVE)
def demo(out: Path, compile: bool, objective: str) -> None:
    """A learned schedule and a plan for a model of scikit-learn's digits, with no download."""
    require("demo")
    prepare_folder(out)
    from fastguide.demo.digits import digits_testbed, run_demo, show_plan

    with own_files(out, FILES):
        testbed = digits_testbed()
        assessments = run_demo(testbed, out, compile=compile, objective=objective)
        closeness = show_plan(testbed, out)
    click.echo(f"\n{'schedule':<28}{'accuracy':>10}{'distance':>10}{'model passes':>15}")
    for name, (accuracy, distance, rows) in assessments.items():
        click.echo(f"{name:<28}{accuracy:>10.1%}{distance:>10.3f}{rows:>15.0%}")
    click.echo("\nA second classifier judges both. Distance is Frechet's, to held-out digits: lower is better.")
    click.echo(f"\n{'the same picture, sooner':<28}{'PSNR to it':>20}{'model passes':>15}")
    for name, (decibels, share) in closeness.items():
        click.echo(f"{name:<28}{decibels:>17.1f} dB{share:>15.0%}")
    click.echo(f"\nThe schedule, the plan and their pictures are in {out}.")
