"""Images from a pipeline's own call, under any schedule."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from fastguide.evaluation.plots import plot_omega
from fastguide.pipelines.guide import guide
from fastguide.pipelines.run import Report
from fastguide.runtime.files import replacing
from fastguide.schedules import Schedule
from fastguide.workflows.backbone import Backbone
from fastguide.workflows.prompt_memory import remember_prompts

PLOTTED_PROMPTS = 10


def generate(
    backbone: Backbone,
    schedule: Schedule,
    prompts: Sequence[str],
    seeds: Sequence[int],
    record: bool = False,
    **options: Any,
) -> tuple[list[Any], Report]:
    """PIL images. Each has a seed of its own, so neither the batch nor the device changes its noise."""
    options = {name: value for name, value in options.items() if value is not None}
    with guide(backbone.pipe, omega=schedule, record=record) as report:
        pixels = backbone.pipe(
            list(prompts),
            height=backbone.size,
            width=backbone.size,
            max_sequence_length=backbone.text_length,
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            output_type="np",
            **dict(backbone.adapter.call_options) | options,
        ).images
    if not torch.from_numpy(pixels).isfinite().all():
        raise FloatingPointError("the pipeline returned NaN: try another --dtype")
    return backbone.pipe.numpy_to_pil(pixels), report


def file_name(index: int, prompt: str) -> str:
    """Only letters and digits of the prompt reach the name."""
    words = re.sub(r"[\W_]+", "-", prompt.lower()).strip("-")[:50].strip("-")
    return f"{index:05}-{words}.png" if words else f"{index:05}.png"


def write_samples(
    backbone: Backbone,
    schedule: Schedule,
    prompts: Sequence[str],
    out: Path,
    seed: int,
    batch_size: int,
    **options: Any,
) -> None:
    """Image `i` has the seed `seed + i`. With its `metadata.jsonl`, the folder is a data set that `score` reads."""
    remember_prompts(backbone.pipe.to(backbone.device))
    curves: dict[str, list[torch.Tensor]] = {}
    for first in tqdm(range(0, len(prompts), batch_size), desc="sampling", unit="batch"):
        batch = prompts[first : first + batch_size]
        images, report = generate(
            backbone, schedule, batch, range(seed + first, seed + first + len(batch)), True, **options
        )
        for index, (prompt, image, weights) in enumerate(
            zip(batch, images, torch.stack(report.weights, 1), strict=True), first
        ):
            with replacing(out / file_name(index, prompt)) as temporary:
                image.save(temporary)
            with (out / "metadata.jsonl").open("a") as listing:
                print(
                    json.dumps({"file_name": file_name(index, prompt), "text": prompt, "seed": seed + index}),
                    file=listing,
                )
            if prompt in curves or len(curves) < PLOTTED_PROMPTS:
                curves.setdefault(prompt, []).append(weights)
    plot_omega(report.times, {prompt: torch.stack(runs, 1) for prompt, runs in curves.items()}, out / "omega.png")
