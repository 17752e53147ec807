"""ComfyUI's own step caches, each at the best of its settings for a number of passes."""

import bisect
import json

import numpy as np

from fastguide.evaluation.closeness import psnr
from fastguide.runtime.files import write_atomically

PEERS = ("EasyCache", "LazyCache", "ForecastCache")
THRESHOLDS = np.geomspace(0.01, 3, 32).round(4).tolist()  # up to the nodes' limit


def variants(peer, setting):
    """Its defaults, and other windows. Those have no limit on skips in a row, and measure change on every element,
    where the nodes take every eighth in each direction, which is few on latents as small as these."""
    if peer == "ForecastCache":
        default, other = {"start_percent": 0.15, "end_percent": 0.9, "max_skip": 2}, {"max_skip": 100}
    else:
        default, other = {"start_percent": 0.15, "end_percent": 0.95, "verbose": False}, {"subsample_factor": 1}
    return [default, *(default | other | {"start_percent": a, "end_percent": b} for a, b in setting.windows)]


class Trials:
    """The caches' runs under one sampler, which are kept in the file at `path`."""

    def __init__(self, comfy, setting, sampler, stock, path):
        self.comfy, self.setting, self.sampler, self.stock, self.path = comfy, setting, sampler, stock, path
        self.runs = json.loads(path.read_text()) if path.exists() else {}

    def run(self, peer, variant, threshold, count):
        inputs = variant | {"reuse_threshold": threshold}
        if (key := json.dumps([peer, count, inputs])) not in self.runs:
            own = {name: value for name, value in inputs.items() if name != "subsample_factor"}
            model = self.comfy(peer, model=self.setting.load(), **own)
            if "subsample_factor" in inputs:
                model.model_options["transformer_options"]["easycache"].subsample_factor = inputs["subsample_factor"]
            pixels, passes = self.setting.sample(self.comfy, model, self.sampler, count)
            self.runs[key] = {"passes": passes, "psnr": round(psnr(pixels, self.stock[:count]), 2), "inputs": inputs}
            write_atomically(self.path, json.dumps(self.runs))
        return self.runs[key]

    def _around(self, peer, variant, passes):
        """The runs on both sides of the least threshold that needs at most `passes`. One picture finds where it is."""
        count, last = len(self.stock), len(THRESHOLDS) - 1
        at = bisect.bisect(THRESHOLDS, False, hi=last, key=lambda t: self.run(peer, variant, t, 1)["passes"] <= passes)
        runs = [self.run(peer, variant, THRESHOLDS[at], count)]
        within = runs[0]["passes"] <= passes
        while (runs[-1]["passes"] <= passes) == within and 0 <= (at := at + (-1 if within else 1)) <= last:
            runs.append(self.run(peer, variant, THRESHOLDS[at], count))
        return runs

    def best(self, peer, passes):
        """With at most `passes`. If no run took exactly so many, the cache gets the next larger number."""
        runs = [run for variant in variants(peer, self.setting) for run in self._around(peer, variant, passes)]
        allowed = min((run["passes"] for run in runs if run["passes"] >= passes), default=passes)
        return max((run for run in runs if run["passes"] <= allowed), key=lambda run: run["psnr"])
