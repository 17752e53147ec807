"""Draws the README's picture from what `python -m benchmarks.frontier` has trained: `python -m benchmarks.samples`."""

import argparse
from pathlib import Path

import torch

import fastguide as fg
from benchmarks.frontier.sweep import ROOT
from examples.fashion_pipeline import CAPTIONS, CLASS_NAMES
from fastguide.demo.testbed import CountedRows
from fastguide.evaluation.plots import plot_grid
from fastguide.sampling.flow import take
from fastguide.workflows.backbone import load_backbone
from fastguide.workflows.options import PAPER_NEGATIVE, ModelOptions

STEPS, OMEGA, SPEED = 28, 2.0, 3  # by the judge, this weight is about as faithful to the prompts as the schedule
LABEL = "{} ({:.0f}\N{NO-BREAK SPACE}passes)"


@torch.no_grad()
def draw(folder, path):
    backbone = load_backbone(str(folder / "pipeline"), ModelOptions())
    backbone.pipe.to(backbone.device)
    prompts = backbone.encode_prompts([*CAPTIONS, PAPER_NEGATIVE])

    def run(seed=0, **options):
        noise = torch.randn(len(CAPTIONS), 4, 8, 8, generator=torch.Generator().manual_seed(seed)).to(backbone.device)
        options = {"omega": OMEGA, "steps": STEPS, "negative": take(prompts, -1)} | backbone.flow_options() | options
        latents = fg.sample(counted := CountedRows(backbone.velocity), noise, take(prompts, slice(-1)), **options)
        return backbone.decode(latents), counted.rows / len(noise)

    plan = fg.Plan()
    for seed in (1, 2):
        run(seed, calibrate=plan)
    rows = {
        "constant guidance": run(),
        "a plan": run(plan=plan.at_speed(SPEED)),
        "a learned schedule": run(omega=fg.load_schedule(folder / "rollout-0")),
    }
    plot_grid({LABEL.format(name, passes): images for name, (images, passes) in rows.items()}, CLASS_NAMES, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=ROOT / "runs/frontier", help="where the testbeds are kept")
    draw(parser.parse_args().models / "text-to-image", ROOT / "docs/results/samples.png")
