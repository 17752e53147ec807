"""Images from a pipeline's own call, under any schedule."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from fastguide.evaluation.plots import plot_omega
from fastguide.families import FAMILIES, call_default
from fastguide.hosts.diffusers.guide import guide
from fastguide.hosts.diffusers.options import call_names
from fastguide.plans.plan import Plan
from fastguide.runtime.files import prepare_folder, replacing
from fastguide.runtime.outputs import in_the_way
from fastguide.sampling.report import Report
from fastguide.schedules import Schedule
from fastguide.workflows.backbone import Backbone, backbone_of
from fastguide.workflows.loading import load_pipeline
from fastguide.workflows.options import ModelOptions
from fastguide.workflows.placement import GIB, place_for_calls
from fastguide.workflows.prompt_memory import PromptMemory, remember_prompts

PLOTTED_PROMPTS = 10
LISTING_FILE, PLOT_FILE = "metadata.jsonl", "omega.png"
# By estimate, the denoiser's activations for 8 images of 1024x1024. Decoding one of them takes less.
MEMORY_AT_1024 = 6 * GIB


def ready_to_sample(backbone: Backbone) -> PromptMemory:
    """Puts the pipeline on its device, as far as it fits beside what is there already, for calls of `generate`."""
    _place(backbone.pipe, backbone.device, backbone.offload, backbone.size)
    return remember_prompts(backbone.pipe)


def _place(pipe: Any, device: torch.device, offload: str, size: int) -> None:
    place_for_calls(pipe, device, offload, MEMORY_AT_1024 * max(size / 1024, 0.5) ** 2)
    if hasattr(getattr(pipe, "vae", None), "enable_slicing"):
        pipe.vae.enable_slicing()


def _size_options(backbone: Backbone) -> dict[str, Any]:
    sizes = {"height": backbone.size, "width": backbone.size, "max_sequence_length": backbone.text_length}
    return sizes | dict(backbone.family.call_options)


def load_for_calls(model: str, device: torch.device, options: ModelOptions) -> tuple[Any, dict[str, Any]]:
    """Any pipeline that takes a prompt, ready on its device, and the options that give its calls their size."""
    pipe = load_pipeline(model, device, options, any_family=True)
    if type(pipe).__name__ in FAMILIES:
        sizes = _size_options(backbone_of(pipe, device, options))
    else:
        sizes = dict.fromkeys(("height", "width"), options.resolution) | {
            "max_sequence_length": options.max_sequence_length
        }
        sizes = {name: value for name, value in sizes.items() if value}
    kind: type = type(pipe)
    if lacking := {"prompt", "num_inference_steps", *sizes} - call_names(kind)[1]:
        raise TypeError(f"{type(pipe).__name__} takes no {', '.join(sorted(lacking))}: calibrate it from Python")
    _place(pipe, device, "none" if device.type == "cpu" else options.offload, sizes.get("height", 1024))
    return pipe, sizes


def negative_prompt_for(backbone: Backbone, schedule: Schedule, given: str | None) -> str:
    """The one that is given, or else the schedule's own, or else the pipeline's."""
    choices = given, schedule.provenance.negative_prompt, call_default(backbone.pipe, "negative_prompt"), ""
    return next(choice for choice in choices if choice is not None)


def generate(
    backbone: Backbone,
    schedule: Schedule,
    prompts: Sequence[str],
    seeds: Sequence[int],
    record: bool = False,
    plan: Plan | None = None,
    **options: Any,
) -> tuple[list[Any], Report]:
    """PIL images. Each has a seed of its own, so neither the batch nor the device changes its noise."""
    options = {name: value for name, value in options.items() if value is not None}
    with guide(backbone.pipe, omega=schedule, plan=plan, record=record) as report:
        pixels = backbone.pipe(
            list(prompts),
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            output_type="np",
            **_size_options(backbone) | options,
        ).images
    if not torch.from_numpy(pixels).isfinite().all():
        raise FloatingPointError("the pipeline returned NaN: try another --dtype")
    return backbone.pipe.numpy_to_pil(pixels), report


def file_name(index: int, prompt: str) -> str:
    """Only letters and digits of the prompt reach the name."""
    words = re.sub(r"[\W_]+", "-", prompt.lower()).strip("-")[:50].strip("-")
    return f"{index:05}-{words}.png" if words else f"{index:05}.png"


def check_sample_folder(out: Path, prompts: Sequence[str]) -> None:
    prepare_folder(out)
    if any(out.glob("*.png")):
        raise FileExistsError(f"{out} already holds images: choose another --out")
    for name in (LISTING_FILE, PLOT_FILE, *map(file_name, range(len(prompts)), prompts)):
        if os.path.lexists(out / name):
            raise in_the_way(out / name)


def write_samples(
    backbone: Backbone,
    schedule: Schedule,
    prompts: Sequence[str],
    out: Path,
    seed: int,
    batch_size: int,
    num_inference_steps: int | None = None,
    negative_prompt: str | None = None,
    facts: Mapping[str, Any] | None = None,
    plan: Plan | None = None,
) -> None:
    """Image `i` has the seed `seed + i`. With its `metadata.jsonl`, the folder is a data set that `score` reads.

    Each image's line there says how it was made, with any further `facts`.
    """
    ready_to_sample(backbone)
    steps = num_inference_steps or call_default(backbone.pipe, "num_inference_steps")
    negative = negative_prompt_for(backbone, schedule, negative_prompt)
    facts = {"schedule": repr(schedule), "steps": steps, "negative_prompt": negative} | dict(facts or {})
    curves: dict[str, list[torch.Tensor]] = {}
    for first in tqdm(range(0, len(prompts), batch_size), desc="sampling", unit="batch"):
        batch = prompts[first : first + batch_size]
        seeds = range(seed + first, seed + first + len(batch))
        images, report = generate(
            backbone, schedule, batch, seeds, True, plan, num_inference_steps=steps, negative_prompt=negative
        )
        # The first batch creates the listing, so a second run that has started in this folder stops here.
        with (out / LISTING_FILE).open("a" if first else "x") as listing:
            for prompt, own_seed, image, weights in zip(
                batch, seeds, images, torch.stack(report.weights, 1), strict=True
            ):
                with replacing(out / (name := file_name(own_seed - seed, prompt))) as temporary:
                    image.save(temporary)
                print(json.dumps({"file_name": name, "text": prompt, "seed": own_seed} | facts), file=listing)
                if prompt in curves or len(curves) < PLOTTED_PROMPTS:
                    curves.setdefault(prompt, []).append(weights)
    plot_omega(report.times, {prompt: torch.stack(runs, 1) for prompt, runs in curves.items()}, out / PLOT_FILE)
