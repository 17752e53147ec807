"""`--plan`, `--speed` and `--max-error`."""

from collections.abc import Mapping
from typing import Any

import click


def plan_options(command: Any) -> Any:
    limit = click.option(
        "--max-error", type=float, help="Run more passes to stay within it; inf never does.  [default: 0.3]"
    )
    speed = click.option("--speed", type=float, help="Run at most 1/SPEED of the passes.  [default: the plan's own]")
    plan = click.option("--plan", help="A folder that `fastguide calibrate` wrote, or its hf:// name.")
    return plan(speed(limit(command)))


def chosen_planning(values: Mapping[str, Any]) -> dict[str, Any]:
    """The `plan` and `max_error` of `fg.guide`, if there is a plan."""
    from fastguide.plans.plan import load_plan
    from fastguide.plans.planner import Planner

    if values["plan"] is None:
        if values["speed"] is not None or values["max_error"] is not None:
            raise ValueError("--speed and --max-error are those of a plan: give --plan too")
        return {}
    planner = Planner(load_plan(values["plan"]), None, values["speed"], values["max_error"])
    return {"plan": planner.plan, "max_error": planner.max_error}
