"""Fastguide Speed against ComfyUI's own step caches at equal passes: `COMFYUI=path python -m benchmarks.comfyui`.

It rewrites the table in docs/comfyui.md. Stock pictures and the caches' runs are kept in runs/comfyui, so a second
time measures only Fastguide.
"""

import argparse
import json
import re
import sys
import tempfile
from unittest import mock

import safetensors.torch
import torch

from benchmarks.comfyui.models import SETTINGS
from benchmarks.comfyui.peers import PEERS, Trials
from benchmarks.comfyui.report import RESULTS, publish
from benchmarks.report import ROOT
from fastguide.evaluation.closeness import psnr
from fastguide.runtime.files import write_atomically
from tests.comfyui.real import CHECKOUT, Real

SPEEDS = (2, 3)


def ours(comfy, setting, sampler, stock):
    """After the node has learned from one picture with another seed. `max_error` is off, to keep the passes equal."""
    with tempfile.TemporaryDirectory() as comfy.folder_paths.models_dir, mock.patch("logging.info") as log:
        models = [comfy("FastguideSpeed", model=setting.load(), speed=speed, max_error=100) for speed in SPEEDS]
        setting.sample(comfy, models[0], sampler, 1, seed=0)
        for model in models:
            pixels, passes = setting.sample(comfy, model, sampler, len(stock))
            estimate = float(re.search(r"Estimated error: ([\d.]+)%", str(log.call_args))[1])
            error = round(100 * float((pixels - stock).norm() / (stock - 0.5).norm()), 3)
            yield {"passes": passes, "psnr": round(psnr(pixels, stock), 2), "estimate": estimate, "error": error}


def rows(comfy, name, sampler):
    setting, kept = SETTINGS[name], ROOT / f"runs/comfyui/{comfy.version}/{name}-{sampler}.safetensors"
    if not kept.exists():
        pixels, passes = setting.sample(comfy, setting.load(), sampler, setting.pictures)
        write_atomically(kept, safetensors.torch.save({"pixels": pixels.contiguous(), "passes": torch.tensor(passes)}))
    stock = safetensors.torch.load_file(kept)
    trials = Trials(comfy, setting, sampler, stock["pixels"], kept.with_suffix(".json"))
    for own in list(ours(comfy, setting, sampler, stock["pixels"])):
        peers = {peer: trials.best(peer, own["passes"]) for peer in PEERS}
        yield {"stock_passes": int(stock["passes"]), "Fastguide": own, **peers}
    setting.load().model.diffusion_model.network.outputs.clear()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="*", default=list(SETTINGS), choices=SETTINGS)
parser.add_argument("--samplers", nargs="*", help="all of each model's by default")
arguments = parser.parse_args()
if CHECKOUT is None or not set(PEERS) <= (comfy := Real()).nodes.keys():
    sys.exit(f"COMFYUI must name a checkout of ComfyUI that has {', '.join(PEERS)}")
for name in arguments.models:
    for sampler in SETTINGS[name].samplers:
        if sampler in (arguments.samplers or [sampler]):
            measured = list(rows(comfy, name, sampler))
            results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            results["versions"] = {"ComfyUI": comfy.version, "torch": torch.__version__}
            results.setdefault(name, {})[sampler] = measured
            write_atomically(RESULTS, json.dumps(results).replace('{"stock', '\n{"stock') + "\n")
            print(name, sampler, "measured", flush=True)
publish(json.loads(RESULTS.read_text()))
