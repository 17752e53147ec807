"""Which schedules are measured, and the files that keep their points."""

import functools
import itertools
import json
from pathlib import Path

from benchmarks.frontier.testbeds import PIPELINES, load_testbed
from fastguide.schedules.notation import parse_schedule

ROOT = Path(__file__).parents[2]
POINTS = ROOT / "benchmarks/results/frontier"
STEPS = 16
SEEDS = (0, 1, 2)
STRENGTHS = (0, 0.15, 0.3, 0.4, 0.5, 0.65, 0.8, 1)
REWARD_WEIGHTS = (0.05, 0.25, 1.5)  # the paper's objectives have no dial, so each seed takes one of these
GRIDS = [(8, 1), (32, 1), (128, 1), (32, 3)]
# Late intervals do best, so they get the finer sweep of weights.
PLACES = {
    **dict.fromkeys([(0, 0.3), (0, 0.6), (0.1, 0.4), (0.2, 0.6), (0.2, 1)], (0.75, 2, 5)),
    **dict.fromkeys([(0.4, 0.7), (0.4, 1), (0.5, 0.9), (0.6, 1)], (0.75, 1.25, 2, 3.2, 5, 8)),
}
# A point takes far longer on a pipeline, so those get two seeds, fewer strengths, and a coarser sweep.
PIPELINE_SEEDS, PIPELINE_STRENGTHS = SEEDS[:2], (0, 0.25, 0.5, 0.75, 1)
PIPELINE_PLACES = {
    **dict.fromkeys([(0, 0.3), (0, 0.6), (0.1, 0.4)], (2, 5)),
    **dict.fromkeys([(0.2, 0.6), (0.2, 1)], (0.75, 2, 5)),
    (0.4, 0.7): (2, 3.2, 5, 8),
    **dict.fromkeys([(0.4, 1), (0.5, 0.9)], (2, 5, 8)),
}


def heuristics(name):
    """{curve: the notations of its schedules, by rising weight}"""
    constants, ramps, places = (0, 0.25, 0.5, 1, 2, 4, 6.5), (0.25, 0.5, 1, 2, 4), PLACES
    if name in PIPELINES:
        constants, ramps, places = (0, 0.5, 1, 2, 4, 6.5), (1, 2), PIPELINE_PLACES
    return {
        "constant": [f"constant:{w}" for w in constants],
        "clamp-linear": [f"clamp-linear:{w},0" for w in ramps],
        **{f"interval {a}-{b}": [f"interval:{w},{a},{b}" for w in weights] for (a, b), weights in places.items()},
    }


def jobs(name, testbed):
    """(curve, key, a function that gives the schedule, how to sample with it)"""
    learn = functools.cache(functools.partial(testbed.learn, progress=False))
    runs = (PIPELINE_SEEDS, PIPELINE_STRENGTHS) if name in PIPELINES else (SEEDS, STRENGTHS)

    def dial(seed, k):
        return lambda: learn(objective="rollout", seed=seed).at_strength(k)

    for curve, notations in heuristics(name).items():
        yield from ((curve, text, functools.partial(parse_schedule, text), {}) for text in notations)
    for seed, k in itertools.product(*runs):
        yield f"rollout, seed {seed}", f"strength {k}", dial(seed, k), {}
    if name in PIPELINES:
        return
    for steps, shift in GRIDS if name == "fashion-mlp" else ():
        for curve, schedule in {"grids: rollout 0.5": dial(0, 0.5), "grids: constant 1": lambda: 1.0}.items():
            yield curve, f"{steps} steps, shift {shift}", schedule, {"steps": steps, "shift": shift}
    for (seed, eta), objective in itertools.product(
        zip(SEEDS, REWARD_WEIGHTS, strict=True), ("gan", "mmd-sc", "mmd-mc")
    ):
        yield objective, f"eta {eta}", functools.partial(learn, objective=objective, seed=seed, reward_weight=eta), {}


def read_points(name):
    path = POINTS / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def forget(name, only):
    if points := read_points(name):
        kept = (json.dumps(point) + "\n" for point in points if not point["curve"].startswith(only))
        (POINTS / f"{name}.jsonl").write_text("".join(kept))


def measure(name, folder, only):
    testbed, done = load_testbed(name, folder), {(point["curve"], point["key"]) for point in read_points(name)}
    POINTS.mkdir(parents=True, exist_ok=True)
    for curve, key, schedule, options in jobs(name, testbed):
        if (curve, key) not in done and curve.startswith(only):
            found = testbed.assess(schedule(), **{"steps": STEPS} | options)._asdict()
            line = json.dumps({"curve": curve, "key": key} | {field: round(value, 4) for field, value in found.items()})
            print(name, line, flush=True)
            with (POINTS / f"{name}.jsonl").open("a") as file:
                print(line, file=file)
