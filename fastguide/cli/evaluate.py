import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import click

from fastguide.cli.declared import build, options_of
from fastguide.cli.plan_options import chosen_planning, plan_options
from fastguide.cli.reading import encoding_option
from fastguide.cli.sample import SCHEDULE_HELP
from fastguide.evaluation.catalogue import METRICS, MetricWeights, extras_of, parse_metrics
from fastguide.evaluation.sweeps import SWEEPS
from fastguide.runtime.extras import require
from fastguide.runtime.files import prepare_folder
from fastguide.workflows.options import ModelOptions


@click.command("eval")
@click.argument("model")
@click.argument("data", type=Path)
@click.option(
    "--schedule", "notations", multiple=True, help=f"{SCHEDULE_HELP} FOLDER@0.8 sets a strength. May be repeated."
)
@click.option(
    "--sweep", "sweeps", multiple=True, default=["table1"], type=click.Choice(list(SWEEPS)), help="Hand-set schedules."
)
@click.option("--baseline", help="The schedule that differences are taken from.  [default: the first]")
@click.option("--metrics", default="clip,dinov2", help=f"Among {', '.join(METRICS)}, with commas between.")
@click.option("--samples", default=1000, type=click.IntRange(3), help="How many of DATA's images to draw.")
@click.option("--negative-prompt", help="For every schedule.  [default: the schedules' own, or else the paper's]")
@click.option("--steps", type=click.IntRange(1), help="[default: the pipeline's]")
@click.option("--seed", default=0, type=click.IntRange(0))
@click.option("--batch-size", default=8, type=click.IntRange(1))
@click.option("--out", type=Path, default="runs/eval", help="Running again with the same folder resumes.")
@plan_options
@encoding_option
@options_of(ModelOptions, MetricWeights)
def evaluate(model: str, data: Path, out: Path, **values: Any) -> None:
    """Compare schedules on the pipeline MODEL, with the captions and real images of DATA."""
    names = parse_metrics(values["metrics"])
    require("pipelines", *extras_of(names))
    from fastguide.data.samples import Source
    from fastguide.data.selection import select
    from fastguide.evaluation.metrics import load_metrics
    from fastguide.runtime import processes
    from fastguide.runtime.locks import lock_folder
    from fastguide.runtime.outputs import refuse_foreign
    from fastguide.schedules.notation import parse_schedule
    from fastguide.workflows.comparison import Evaluation, Protocol, shared_negative
    from fastguide.workflows.generation import text_to_image_loader
    from fastguide.workflows.report import REPORT_FILES, markdown, write_report

    swept = [notation for sweep in values["sweeps"] for notation in SWEEPS[sweep]]
    schedules = {text: parse_schedule(text) for text in (values["baseline"], *swept, *values["notations"]) if text}
    if not schedules:
        raise ValueError("there is nothing to compare: give a --schedule or a --sweep")
    negative, remarks = shared_negative(schedules, values["negative_prompt"])
    protocol = Protocol(values["seed"], values["batch_size"], values["steps"], negative)
    if planning := chosen_planning(values):
        remarks.append(f"Every schedule ran under the plan {values['plan']} at speed {planning['plan'].speed:g}.")
    device, weights = processes.default_device(), dataclasses.asdict(build(MetricWeights, values))
    prepare_folder(out)
    with contextlib.ExitStack() as held:
        if processes.rank() == 0:
            held.enter_context(lock_folder(out))
            refuse_foreign(out, REPORT_FILES)
        loading, plan = build(ModelOptions, values), planning.get("plan")
        load = text_to_image_loader(model, loading, schedules.values(), plan, values["negative_prompt"])
        selection = select(Source(data, values["encoding"], exclude=(out,)), values["samples"])
        metrics = load_metrics(names, weights, device)
        evaluation = Evaluation(load(), metrics, protocol, out, planning)
        if rows := evaluation.run(selection, schedules):
            prompts = evaluation.prompts
            if len(prompts) < values["samples"]:
                remarks.append(f"The data gave {len(prompts)} distinct images, and so as many samples.")
            facts = {"model": model, "resolution": evaluation.backbone.size, "data": data, "samples": len(prompts)}
            facts |= dataclasses.asdict(protocol) | {"weights": weights, "remarks": remarks}
            write_report(rows, rows[0], prompts[: len(rows[0].shown)], facts, out)
            click.echo(f"{markdown(rows, rows[0], remarks)}The tables and pictures are in {out}.")
