from pathlib import Path
from typing import Any

import click

from fastguide.cli.declared import build, options_of
from fastguide.cli.plan_options import chosen_planning, plan_options
from fastguide.cli.reading import encoding_option
from fastguide.runtime.extras import require
from fastguide.workflows.options import ModelOptions

DEFAULT_SCHEDULE = "4"
SCHEDULE_HELP = (
    "A weight omega, interval:OMEGA,START,STOP, clamp-linear:OMEGA,FLOOR, or a saved schedule's folder or hf:// name."
)


@click.command()
@click.argument("model")
@click.option("--prompt", "prompts", multiple=True, help="May be repeated.")
@click.option("--prompts", "prompt_file", type=Path, help="A file of lines, a table, or a folder of text files.")
@click.option(
    "--schedule",
    "notation",
    help=f"{SCHEDULE_HELP}  [default: {DEFAULT_SCHEDULE} for a family that `train` takes, or else the pipeline's own]",
)
@click.option("--strength", type=float, help="From 0 (closest to the data) to 1.  [default: the schedule's own]")
@click.option("--negative-prompt", help="[default: the schedule's own, or else the pipeline's]")
@click.option("--out", type=Path, default="runs/samples")
@click.option("--images", default=1, type=click.IntRange(1, 100_000), help="For each prompt.")
@click.option("--steps", type=click.IntRange(1), help="[default: the pipeline's]")
@click.option("--seed", default=0, type=click.IntRange(0), help="Of the first image. The next has the next seed.")
@click.option("--batch-size", default=4, type=click.IntRange(1))
@plan_options
@encoding_option
@options_of(ModelOptions)
def sample(
    model: str, prompts: tuple[str, ...], prompt_file: Path | None, notation: str | None, out: Path, **values: Any
) -> None:
    """Images from the diffusers pipeline MODEL under any schedule, and a plot of the weights used."""
    require("data", "pipelines")
    from fastguide.data.prompts import read_prompts
    from fastguide.schedules.notation import parse_schedule
    from fastguide.workflows.backbone import Backbone
    from fastguide.workflows.generation import check_sample_folder, text_to_image_loader, write_samples

    texts = [*prompts, *(read_prompts(prompt_file, values["encoding"]) if prompt_file else ())]
    if not texts:
        raise ValueError("give a prompt with --prompt, or a file of them with --prompts")
    schedule, planning = parse_schedule(notation or DEFAULT_SCHEDULE), chosen_planning(values)
    if values["strength"] is not None:
        schedule = schedule.at_strength(values["strength"])
        notation = f"{notation}@{values['strength']:g}"
    texts = [text for text in texts for _ in range(values["images"])]
    check_sample_folder(out, texts)
    options = build(ModelOptions, values)
    loaded = text_to_image_loader(model, options, [schedule], planning.get("plan"), values["negative_prompt"])()
    notation = notation or (DEFAULT_SCHEDULE if isinstance(loaded, Backbone) else None)
    facts: dict[str, Any] = {"schedule": notation, "model": model}
    if planning:
        facts |= {"plan": values["plan"], "speed": planning["plan"].speed}
    if options.lora:
        facts |= {"lora": options.lora, "lora_scale": options.lora_scale}
    seed, batch_size, steps, negative = (values[name] for name in ("seed", "batch_size", "steps", "negative_prompt"))
    write_samples(
        loaded, schedule if notation else None, texts, out, seed, batch_size, steps, negative, facts, planning
    )
    click.echo(f"{len(texts)} images{' and omega.png' if notation else ''} are in {out}.")
