import contextlib
from pathlib import Path
from typing import Any

import click

from fastguide.cli.declared import build, options_of
from fastguide.cli.reading import encoding_option
from fastguide.cli.sample import DEFAULT_SCHEDULE, SCHEDULE_HELP
from fastguide.runtime.extras import require
from fastguide.workflows.options import ModelOptions


@click.command()
@click.argument("model")
@click.option("--prompts", "prompt_file", type=Path, help="A file of lines, or a table.  [default: 20 of our own]")
@click.option("--schedule", "notation", help=f"{SCHEDULE_HELP}  [default: the pipeline's own guidance]")
@click.option("--negative-prompt", help="[default: the schedule's own, or else the pipeline's]")
@click.option("--steps", type=click.IntRange(4), help="[default: the pipeline's]")
@click.option("--seed", default=0, type=click.IntRange(0))
@click.option("--batch-size", default=2, type=click.IntRange(1, 8))
@click.option("--out", type=Path, default="runs/plan")
@encoding_option
@options_of(ModelOptions)
def calibrate(model: str, prompt_file: Path | None, notation: str | None, out: Path, **values: Any) -> None:
    """A plan that gives the pictures of the diffusers pipeline MODEL for a fraction of its model passes."""
    require("data", "pipelines")
    from fastguide.data.prompts import read_prompts
    from fastguide.families import FAMILIES, call_default
    from fastguide.runtime import processes
    from fastguide.runtime.locks import lock_folder
    from fastguide.runtime.outputs import refuse_foreign
    from fastguide.schedules.notation import parse_schedule
    from fastguide.workflows.calibration import OUTPUT_FILES, Calls, calibrate_and_try
    from fastguide.workflows.generation import load_for_calls

    prompts = read_prompts(prompt_file, values["encoding"]) if prompt_file else []
    schedule, device = parse_schedule(notation) if notation else None, processes.default_device()
    with contextlib.ExitStack() as held:

        def claim() -> None:
            held.enter_context(lock_folder(out))
            refuse_foreign(out, OUTPUT_FILES)

        processes.on_first(claim)
        pipe, options = load_for_calls(model, device, build(ModelOptions, values))
        steps = values["steps"] or call_default(pipe, "num_inference_steps")
        options |= {"negative_prompt": values["negative_prompt"]} if values["negative_prompt"] is not None else {}
        calls = Calls(pipe, schedule, steps, options, values["batch_size"], values["seed"])
        # `sample` and `eval` guide a model even if its own call does not, so the plan must know that too.
        also = parse_schedule(DEFAULT_SCHEDULE) if type(pipe).__name__ in FAMILIES and schedule is None else None
        if table := calibrate_and_try(calls, prompts, also, out):
            click.echo(f"{table}\nThe plan, this table and its pictures are in {out}.")
