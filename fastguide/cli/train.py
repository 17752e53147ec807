import functools
from pathlib import Path
from typing import Any

import click

from fastguide.cli.declared import build, given, options_of
from fastguide.cli.reading import encoding_option
from fastguide.runtime.extras import require
from fastguide.training.settings import DEFAULT_OBJECTIVE, OBJECTIVES, PRESETS, choose_objective, make_settings
from fastguide.workflows.options import FITTED, PIPELINE_ROLLOUT, ModelOptions, TrainOptions

KINDS = [kind for kind, _ in OBJECTIVES.values()]


def _defaults(name: str) -> str:
    if name in FITTED:
        return f"default: {FITTED[name]}"
    values = {each: getattr(settings, name) for each in OBJECTIVES if hasattr(settings := make_settings(each), name)}
    if name in PIPELINE_ROLLOUT:
        values["rollout"] = PIPELINE_ROLLOUT[name]
    shared = len(values) == len(OBJECTIVES) and len(set(values.values())) == 1
    return f"default: {values['gan']}" if shared else ", ".join(f"{each}: {value}" for each, value in values.items())


@click.command()
@click.argument("model")
@click.argument("data", type=Path)
@click.option("--out", type=Path, default="runs/train", help="Folder for the schedule, checkpoint, log and pictures.")
@click.option(
    "--objective", type=click.Choice(list(OBJECTIVES)), help=f"[default: {DEFAULT_OBJECTIVE}, or gan with a preset]"
)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    help="A column of the paper's table 16, in place of the defaults below.",
)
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
@encoding_option
@options_of(ModelOptions, TrainOptions)
@options_of(*KINDS, defaults=_defaults)
def train(model: str, data: Path, out: Path, objective: str | None, preset: str | None, **values: Any) -> None:
    """Learn a schedule for the diffusers pipeline MODEL from the captioned images in DATA."""
    require("data", "pipelines", "clip")
    from fastguide.families import text_to_image_family
    from fastguide.runtime import processes
    from fastguide.workflows.backbone import backbone_of
    from fastguide.workflows.loading import find_model, load_pipeline, outline
    from fastguide.workflows.training import Job, run_job

    loading = build(ModelOptions, values)
    job = Job(
        data,
        out,
        choose_objective(objective, preset),
        preset,
        changes=given(values, *KINDS),
        backbone=loading,
        options=build(TrainOptions, values),
        loop={name: values[name] for name in ("compile", "cuda_graph", "seed")},
        **{name: values[name] for name in ("encoding", "trackers", "resume")},
    )
    device, stored = processes.default_device(), functools.cache(lambda: find_model(model))

    def check_configs() -> None:
        text_to_image_family(stored().class_name)
        if (empty := outline(stored(), loading)) is not None:
            backbone_of(empty, device, loading)

    result = run_job(job, lambda: load_pipeline(stored(), device, loading), device, check_configs)
    if processes.rank() == 0:
        click.echo(result.summary(out))
