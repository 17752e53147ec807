import contextlib
from pathlib import Path
from typing import Any

import click

from fastguide.cli.call_options import call_arguments, call_options, scheduler_maker
from fastguide.cli.declared import build, options_of
from fastguide.cli.reading import encoding_option
from fastguide.cli.sample import DEFAULT_SCHEDULE, SCHEDULE_HELP
from fastguide.runtime.extras import require
from fastguide.workflows.options import ModelOptions


@click.command()
@click.argument("model")
@click.option("--prompts", "prompt_file", type=Path, help="As for `sample`.  [default: our own]")
@click.option("--schedule", "notation", help=f"{SCHEDULE_HELP}  [default: the pipeline's own guidance]")
@call_options
@click.option("--pictures", default=1, type=click.IntRange(1, 1000), help="To learn from.")
@click.option("--tried", default=1, type=click.IntRange(0, 16), help="Other prompts to try the plan on.")
@click.option("--plan", "existing", help="Only try this plan: a folder, or its hf:// name.")
@click.option("--caches", is_flag=True, help="Also try diffusers' caches, at eight settings.")
@click.option("--seed", default=0, type=click.IntRange(0))
@click.option("--batch-size", default=2, type=click.IntRange(1, 8))
@click.option("--out", type=Path, help="[default: runs/plan, or runs/trial with --plan]")
@encoding_option
@options_of(ModelOptions)
def calibrate(model: str, prompt_file: Path | None, notation: str | None, existing: str | None, **values: Any) -> None:
    """A plan that gives the pictures of the diffusers pipeline MODEL for a fraction of its model passes."""
    require("data", "pipelines")
    from fastguide.data.prompts import read_prompts
    from fastguide.families import FAMILIES
    from fastguide.plans.plan import load_plan
    from fastguide.runtime import processes
    from fastguide.runtime.fingerprints import fingerprint
    from fastguide.runtime.locks import lock_folder
    from fastguide.runtime.outputs import refuse_foreign
    from fastguide.schedules.notation import parse_schedule
    from fastguide.workflows import calibration
    from fastguide.workflows.generation import check_guidance, loader, place
    from fastguide.workflows.loaded import Loaded, require_arguments

    given = read_prompts(prompt_file, values["encoding"]) if prompt_file else []
    prompts, held_out = calibration.split_prompts(given, values["pictures"], values["tried"])
    schedule, plan = parse_schedule(notation) if notation else None, load_plan(existing) if existing else None
    arguments, scheduler = call_arguments(values), scheduler_maker(values["scheduler"])
    loading, out = build(ModelOptions, values), values["out"] or Path("runs/trial" if plan else "runs/plan")
    place_of_model = str(Path(model).resolve()) if Path(model).exists() else model.removeprefix("hf://")
    name = fingerprint(place_of_model, loading.lora)
    processes.default_device()  # which joins the other processes

    def check(loaded: Loaded) -> None:
        pipe = loaded.pipe
        require_arguments(pipe, "num_inference_steps", *loaded.call_options, *arguments, *["prompt"] * bool(given))
        check_guidance(pipe, [schedule], plan)
        pipe.scheduler = scheduler(pipe.scheduler)
        calibration.refuse_another_model(out, name, pipe)

    with contextlib.ExitStack() as held:

        def claim() -> None:
            held.enter_context(lock_folder(out))
            refuse_foreign(out, calibration.TRIAL_FILES if plan else calibration.OUTPUT_FILES)
            calibration.refuse_another_model(out, name)

        processes.on_first(claim)
        place(loaded := loader(model, loading, check)())
        pipe = loaded.pipe
        calls = calibration.Calls(pipe, schedule, loaded.call_options | arguments, values["batch_size"], values["seed"])
        if plan is None:
            # `sample` and `eval` guide these families even if their own call does not, so the plan must know that too.
            also = parse_schedule(DEFAULT_SCHEDULE) if type(pipe).__name__ in FAMILIES and schedule is None else None
            plan = calibration.calibrate(calls, prompts, also)
            if processes.rank() == 0:
                calibration.save(plan, name, out)
                click.echo(f"The plan is in {out}.")
        if held_out and processes.rank() == 0:
            table = calibration.write_trial(calls, plan, held_out, calls.seed + len(prompts), values["caches"], out)
            click.echo(f"{table}\nThis table and its pictures are in {out}.")
