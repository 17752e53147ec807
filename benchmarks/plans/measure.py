"""Plans and their peers on prompts and seeds that calibration never saw. Each function yields rows of results."""

import time
import warnings
from dataclasses import replace

import numpy as np
import torch

import fastguide as fg
from benchmarks.measure import DEVICE
from benchmarks.plans import peers
from fastguide.evaluation.closeness import psnr

SPEEDS = (2, 3, 4)
TESTED = 32


def _labels(count, held_out):
    return torch.arange(count, device=DEVICE) % 5 * 2 + held_out


def calibrated(backbone, call, samples=1):
    plan, labels = fg.Plan(), _labels(samples, False)
    backbone.sample(call, backbone.start(call, labels, 0), labels, calibrate=plan)
    return plan


class Trial:
    def __init__(self, backbone, call, count=TESTED):
        self.backbone, self.call, self.labels = backbone, call, _labels(count, True)
        self.x = backbone.start(call, self.labels, 100)
        latents, self.passes = backbone.sample(call, self.x, self.labels)
        self.stock = backbone.decode(latents)

    def psnr(self, latents):
        return round(psnr(self.backbone.decode(latents).nan_to_num(), self.stock), 1)

    def of_plan(self, plan):
        with warnings.catch_warnings(action="ignore"):  # that it runs more steps, which its share shows
            latents, passes = self.backbone.sample(self.call, self.x, self.labels, plan=plan)
        return {"share": round(passes / self.passes, 3), "psnr": self.psnr(latents)}

    def of_peer(self, settings):
        """Its best setting on these very samples, which flatters it."""
        return max(self.psnr(run(self.backbone, self.call, self.x, self.labels, *rest)) for run, *rest in settings)


def fidelity(backbone):
    call = backbone.stock
    plan, richer, trial = calibrated(backbone, call), calibrated(backbone, call, 16), Trial(backbone, call)
    for speed in SPEEDS:
        more = {"from 16": trial.of_plan(richer.at_speed(speed))["psnr"]}
        yield {"method": "plan", **trial.of_plan(plan.at_speed(speed)), **more}
        count = call.steps // speed
        for name, settings in peers.settings(backbone, call, count).items():
            yield {"method": name, "share": round(count / call.steps, 3), "psnr": trial.of_peer(settings)}
    if backbone.pipe is not None:
        from benchmarks.plans.pipeline import caches

        for name, latents, share in caches(backbone, trial.x, trial.labels):
            yield {"method": name, "share": round(share, 3), "psnr": trial.psnr(latents)}


def other_calls(backbone):
    """One plan at speed 3 on calls that it did not record, beside a plan calibrated on each, and fewer steps."""
    stock = backbone.stock
    changes = {
        "the recorded call": {},
        **{f"{steps} steps": {"steps": steps} for steps in (12, 20, 50)},
        **{f"shift x{factor:g}": {"shift": stock.shift * factor} for factor in (0.33, 2)},
        **{f"omega {omega:g}": {"omega": omega} for omega in (0.0, 1.5, 7.0)},
        "an interval": {"omega": fg.Interval(stock.omega, 0.15, 0.6)},
        "Rescale": {"rule": fg.Rescale(0.7)},
        **{f"strength {strength:g}": {"strength": strength} for strength in (0.75, 0.5)},
        **({"sides x1.5": {"zoom": 1.5}} if backbone.resizes else {}),
    }
    plan = calibrated(backbone, stock).at_speed(3)
    for name, change in changes.items():
        call = replace(stock, **change)
        trial = Trial(backbone, call, 16)
        row, sigmas = trial.of_plan(plan), backbone.sigmas(call)
        row["fewer steps"] = trial.psnr(backbone.sample(call, trial.x, trial.labels, sigmas=_thinned(sigmas, row))[0])
        yield {"call": name, **row, "own plan": trial.of_plan(calibrated(backbone, call).at_speed(3))["psnr"]}


def _thinned(sigmas, row):
    count = round((len(sigmas) - 1) * row["share"])
    places = np.linspace(0, len(sigmas) - 1, count + 1)
    return np.interp(places, range(len(sigmas)), sigmas).tolist()


def timing(backbone):
    """The first fit of a new grid, and for the pipeline its wall time."""
    plan = calibrated(backbone, backbone.stock)
    for steps in (20, 40, 50, 100):
        for speed in (2, 4):
            start = time.perf_counter()
            with warnings.catch_warnings(action="ignore"):
                len(
                    fg.Stepper(
                        omega=3.5,
                        sigmas=backbone.sigmas(replace(backbone.stock, steps=steps)),
                        plan=plan.at_speed(speed),
                    )
                )
            yield {"steps": steps, "speed": speed, "fit seconds": round(time.perf_counter() - start, 3)}
    if backbone.pipe is not None:
        from benchmarks.plans.pipeline import wall_times

        for batch in (1, 10):
            labels = _labels(batch, True)
            for speed, share, taken in wall_times(
                backbone, plan, SPEEDS, backbone.start(backbone.stock, labels, 100), labels
            ):
                yield {"batch": batch, "speed": speed, "share": round(share, 3), "time": round(taken, 3)}
