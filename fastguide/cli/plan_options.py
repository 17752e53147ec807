"""`--plan` and `--speed`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from fastguide.plans.plan import Plan


def plan_options(command: Any) -> Any:
    speed = click.option("--speed", type=float, help="Run at most 1/SPEED of the passes.  [default: the plan's own]")
    return click.option("--plan", help="A folder that `fastguide calibrate` wrote, or its hf:// name.")(speed(command))


def chosen_plan(values: Mapping[str, Any]) -> "Plan | None":
    from fastguide.plans.plan import load_plan

    if values["plan"] is None:
        if values["speed"] is not None:
            raise ValueError("--speed is that of a plan: give --plan too")
        return None
    plan = load_plan(values["plan"])
    return plan if values["speed"] is None else plan.at_speed(values["speed"])
