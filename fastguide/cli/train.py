from pathlib import Path
from typing import Any

import click

from fastguide.cli.declared import build, given, options_of
from fastguide.runtime.extras import require
from fastguide.training.settings import DEFAULT_OBJECTIVE, OBJECTIVES, PRESETS, choose_objective, make_settings
from fastguide.workflows.options import ModelOptions, TrainOptions

KINDS = [kind for kind, _ in OBJECTIVES.values()]


def _defaults(name: str) -> str:
    values = {each: getattr(settings, name) for each in OBJECTIVES if hasattr(settings := make_settings(each), name)}
    shared = len(values) == len(OBJECTIVES) and len(set(values.values())) == 1
    return f"default: {values['gan']}" if shared else ", ".join(f"{each}: {value}" for each, value in values.items())


@click.command()
@click.argument("model")
@click.argument("data", type=Path)
@click.option("--out", type=Path, default="runs/train", help="Folder for the schedule, checkpoint, log and pictures.")
@click.option(
    "--objective", type=click.Choice(list(OBJECTIVES)), help=f"[default: {DEFAULT_OBJECTIVE}, or gan with a preset]"
)
@click.option("--preset", type=click.Choice(list(PRESETS)), help="A column of the paper's table 16.")
@click.option("--compile", is_flag=True, help="Compile the training step.")
@click.option(
    "--cuda-graph/--no-cuda-graph",
    default=None,
    help="Replay each update as a CUDA graph.  [default: with --compile, on a GPU]",
)
@click.option("--resume", is_flag=True, help="Go on with the run in --out, if there is one.")
@click.option("--seed", default=0, type=click.IntRange(0))
@click.option(
    "--tracker", "trackers", multiple=True, help="One of accelerate's trackers, such as tensorboard or wandb."
)
@options_of(ModelOptions, TrainOptions)
@options_of(*KINDS, defaults=_defaults)
def train(model: str, data: Path, out: Path, objective: str | None, preset: str | None, **values: Any) -> None:
    """Learn a schedule for the diffusers pipeline MODEL from the captioned images in DATA."""
    require("data", "pipelines", "clip")
    from fastguide.runtime import processes
    from fastguide.workflows.training import train_pipeline

    comparison = train_pipeline(
        model,
        data,
        out,
        build(ModelOptions, values),
        build(TrainOptions, values),
        choose_objective(objective, preset),
        preset,
        given(values, *KINDS),
        **{name: values[name] for name in ("trackers", "resume", "compile", "cuda_graph", "seed")},
    )
    if processes.rank() > 0:
        return
    click.echo(f"The schedule is in {out}.")
    if comparison is None:
        click.echo("It was NOT compared with constant guidance, which needs 4 held-out samples and a reward.")
        return
    click.echo(f"\n{f'on {comparison.samples} held-out prompts':<28}{'reward':>10}{'distance':>12}")
    points = {f"constant {omega:g}": point for omega, point in comparison.constants.items()} | {
        "learned": comparison.learned
    }
    for name, point in points.items():
        click.echo(f"{name:<28}{point.reward:>10.4f}{point.distance:>12.4g}")
    click.echo(
        f"\n{comparison.verdict()}\nThese are training's own judges. For others, with intervals: fastguide eval."
    )
