"""Images from a pipeline's own call, under any schedule."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from fastguide.evaluation.plots import plot_omega
from fastguide.families import FAMILIES, call_default
from fastguide.hosts.diffusers.guide import guide
from fastguide.plans.plan import Plan
from fastguide.runtime.files import prepare_folder, replacing
from fastguide.runtime.outputs import in_the_way
from fastguide.runtime.processes import default_device
from fastguide.sampling.report import Report
from fastguide.schedules import Schedule
from fastguide.workflows.backbone import Backbone, backbone_of
from fastguide.workflows.loaded import Loaded, batch_arguments, require_arguments, takes
from fastguide.workflows.loading import find_model, load_pipeline, outline
from fastguide.workflows.options import ModelOptions
from fastguide.workflows.placement import GIB, place_for_calls
from fastguide.workflows.prompt_memory import PromptMemory, remember_prompts

PLOTTED_PROMPTS = 10
LISTING_FILE, PLOT_FILE = "metadata.jsonl", "omega.png"
# By estimate, the denoiser's activations for 8 images of 1024x1024. Decoding one of them takes less.
MEMORY_AT_1024 = 6 * GIB
SMALL_SIDE = 128  # up to which a batch is decoded at once: 64 such images take the memory of one of 1024x1024
# Arguments that no text-to-image pipeline takes.
OTHER_KINDS = {"num_frames": "makes videos"} | dict.fromkeys(
    ("strength", "mask_image", "controlnet_conditioning_scale"), "needs an image"
)


def place(loaded: Loaded) -> None:
    """Puts the pipeline on its device, as far as it fits beside what is there already."""
    pipe = loaded.pipe
    place_for_calls(pipe, loaded.device, loaded.offload, MEMORY_AT_1024 * max(loaded.size / 1024, 0.5) ** 2)
    video = takes(pipe, "num_frames")
    for saving in ["enable_slicing"] * (video or loaded.size > SMALL_SIDE) + ["enable_tiling"] * video:
        with contextlib.suppress(AttributeError, NotImplementedError):  # not every VAE has it
            getattr(pipe.vae, saving)()


def ready_to_sample(loaded: Loaded) -> PromptMemory:
    """For calls of `generate`."""
    place(loaded)
    return remember_prompts(loaded.pipe)


def loader(model: str, options: ModelOptions, check: Callable[[Loaded], Any]) -> Callable[[], Loaded]:
    """A function that loads any pipeline into the host's memory.

    `check` may refuse it. It is tried at once on the pipeline's `outline`, so that no weights are loaded in vain.
    """
    stored, device = find_model(model), default_device()

    def checked(pipe: Any) -> Loaded:
        offload = "none" if device.type == "cpu" else options.offload
        if stored.class_name in FAMILIES:
            loaded: Loaded = backbone_of(pipe, device, options)
        else:
            loaded = Loaded(pipe, device, options.resolution, options.max_sequence_length, offload)
        check(loaded)
        return loaded

    if (empty := outline(stored, options)) is not None:
        checked(empty)
    return lambda: checked(load_pipeline(stored, device, options))


def check_guidance(pipe: Any, schedules: Iterable[Schedule | None], plan: Plan | None) -> None:
    """Raises what `fg.guide` does before any call."""
    for schedule in schedules:
        with guide(pipe, omega=schedule, plan=plan):
            pass


def text_to_image_loader(
    model: str, options: ModelOptions, schedules: Collection[Schedule], plan: Plan | None, negative_prompt: str | None
) -> Callable[[], Loaded]:
    """`loader`, for calls of `generate` with these."""

    def check(loaded: Loaded) -> None:
        pipe, side = loaded.pipe, loaded.call_options.get("height", 0)
        require_arguments(pipe, "prompt", "num_inference_steps", *loaded.call_options)
        require_arguments(pipe, *["negative_prompt"] * bool(negative_prompt))
        if other := next((what for name, what in OTHER_KINDS.items() if takes(pipe, name)), None):
            raise TypeError(f"this command takes text-to-image pipelines, and {type(pipe).__name__} {other}")
        if side % (factor := getattr(pipe, "vae_scale_factor", 1)):
            raise ValueError(f"the resolution must be a multiple of {factor}, got {side}")
        check_guidance(pipe, schedules, plan)

    return loader(model, options, check)


def negative_prompt_for(loaded: Loaded, schedule: Schedule | None, given: str | None) -> str | None:
    """The one that is given, or else the schedule's own, or else the pipeline's."""
    if not takes(loaded.pipe, "negative_prompt"):
        return None
    own = call_default(loaded.pipe, "negative_prompt"), "" if isinstance(loaded, Backbone) else None
    return next(
        (text for text in (given, schedule.provenance.negative_prompt if schedule else None, *own) if text is not None),
        None,
    )


def generate(
    loaded: Loaded,
    schedule: Schedule | None,
    prompts: Sequence[str],
    seeds: Sequence[int],
    record: bool = False,
    planning: Mapping[str, Any] | None = None,
    **options: Any,
) -> tuple[list[Any], Report]:
    """PIL images. `planning` has the `plan` and `max_error` of `fg.guide`."""
    arguments = batch_arguments(loaded.pipe, prompts, seeds, loaded.call_options | options)
    with guide(loaded.pipe, omega=schedule, record=record, **planning or {}) as report:
        pixels = loaded.pipe(**arguments, output_type="np")[0]
    if pixels.ndim != 4:
        raise TypeError(f"this command takes text-to-image pipelines, and {type(loaded.pipe).__name__} is none")
    if not torch.from_numpy(pixels).isfinite().all():
        raise FloatingPointError("the pipeline returned NaN: try another --dtype")
    return loaded.pipe.numpy_to_pil(pixels), report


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
    loaded: Loaded,
    schedule: Schedule | None,
    prompts: Sequence[str],
    out: Path,
    seed: int,
    batch_size: int,
    num_inference_steps: int | None = None,
    negative_prompt: str | None = None,
    facts: Mapping[str, Any] | None = None,
    planning: Mapping[str, Any] | None = None,
) -> None:
    """Image `i` has the seed `seed + i`. With its `metadata.jsonl`, the folder is a data set that `score` reads.

    Each image's line there says how it was made, with any further `facts`. Without a schedule the pipeline's own
    guidance stands, and there is no plot.
    """
    ready_to_sample(loaded)
    steps = num_inference_steps or call_default(loaded.pipe, "num_inference_steps")
    negative = negative_prompt_for(loaded, schedule, negative_prompt)
    facts = {"schedule": repr(schedule), "steps": steps, "negative_prompt": negative} | dict(facts or {})
    curves: dict[str, list[torch.Tensor]] = {}
    times: list[float] = []
    options: dict[str, Any] = {"num_inference_steps": steps, "negative_prompt": negative}
    for first in tqdm(range(0, len(prompts), batch_size), desc="sampling", unit="batch"):
        batch = prompts[first : first + batch_size]
        seeds = range(seed + first, seed + first + len(batch))
        plotted = schedule is not None and (len(curves) < PLOTTED_PROMPTS or not curves.keys().isdisjoint(batch))
        images, report = generate(loaded, schedule, batch, seeds, plotted, planning, **options)
        times = times or report.times
        plotted &= report.times == times  # a plan may choose other steps for another batch
        # The first batch creates the listing, so a second run that has started in this folder stops here.
        with (out / LISTING_FILE).open("a" if first else "x") as listing:
            for row, (prompt, own_seed, image) in enumerate(zip(batch, seeds, images, strict=True)):
                with replacing(out / (name := file_name(own_seed - seed, prompt))) as temporary:
                    image.save(temporary, compress_level=1)
                print(json.dumps({"file_name": name, "text": prompt, "seed": own_seed} | facts), file=listing)
                if plotted and (prompt in curves or len(curves) < PLOTTED_PROMPTS):
                    curves.setdefault(prompt, []).append(torch.stack(report.weights)[:, row])
    if curves:
        plot_omega(times, {prompt: torch.stack(runs, 1) for prompt, runs in curves.items()}, out / PLOT_FILE)
