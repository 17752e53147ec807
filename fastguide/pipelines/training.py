"""Learning a schedule for a pipeline from a folder of captioned images."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from fastguide.data.cache import EncodedDataset, EncodingCache
from fastguide.data.sources import survey
from fastguide.evaluation.clip import Clip
from fastguide.evaluation.plots import plot_grid, plot_omega
from fastguide.files import prepare_folder
from fastguide.flow import Flow, map_cond
from fastguide.pipelines.backbone import Backbone, fingerprint, load_backbone
from fastguide.pipelines.identity import describe
from fastguide.pipelines.options import ModelOptions, TrainOptions
from fastguide.pipelines.rewards import LatentJudge, import_reward
from fastguide.sampling import sample, time_grid
from fastguide.schedules import NetworkSchedule, Provenance
from fastguide.training import batches, processes
from fastguide.training.held_out import Comparison, compare_with_constant
from fastguide.training.loop import make_task, train
from fastguide.training.run_folder import lock_folder, refuse_existing_run
from fastguide.training.settings import Settings, make_settings

# Decoding with a gradient takes about 3.3 GiB an image at 512x512, so four fit a 24 GB card beside a 1B backbone.
REWARD_BATCH_AT_512 = 4
PICTURED_PROMPTS = 6


def _check_folder(out: Path, resume: bool) -> None:
    prepare_folder(out)
    with lock_folder(out):
        refuse_existing_run(out, resume)


def _encode(
    backbone: Backbone, data: Path, options: TrainOptions, count: int
) -> tuple[EncodingCache, EncodedDataset, EncodedDataset, Any]:
    """Fills the cache, and then lets the text encoders go."""
    backbone.pipe.to(backbone.device)
    images_key = fingerprint(backbone.pipe.vae, backbone.size)
    text_key = fingerprint(
        *backbone.components("text_encoder", "tokenizer").values(),
        backbone.family.name,
        backbone.text_length,
        backbone.pipe.transformer.config.get("joint_attention_dim"),
    )
    cache = EncodingCache(Path(options.cache).expanduser(), images_key, text_key, backbone.text_length)
    training, held_out = cache.fill(data, backbone, count, min(options.held_out, count // 5))
    negative = cache.negative(options.negative_prompt, backbone)
    backbone.drop_text_encoders()
    return cache, training, held_out, negative


def _pictures(
    backbone: Backbone,
    cache: EncodingCache,
    dataset: Any,
    negative: Any,
    settings: Settings,
    schedule: NetworkSchedule,
    stem: Path,
) -> None:
    latents, cond = next(batches.in_order(dataset, PICTURED_PROMPTS, backbone.device, PICTURED_PROMPTS))
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0)).to(latents.device)
    options = {
        "negative": negative,
        "steps": settings.sampling_steps,
        "shift": settings.shift,
    } | backbone.flow_options()
    samples, weights = sample(backbone.velocity, noise, cond, omega=schedule, return_omega=True, **options)
    captions = cache.captions(cond["caption"])  # type: ignore[index]
    with torch.no_grad():
        rows = {
            name: [backbone.decode(x[None])[0] for x in batch]
            for name, batch in {"data": latents, "sampled": samples}.items()
        }
    plot_grid(rows, captions, stem.with_name(f"{stem.name}-samples.png"))
    curves = {caption: weights[:, i, None] for i, caption in enumerate(captions)}
    plot_omega(
        time_grid(settings.sampling_steps, settings.shift)[:-1], curves, stem.with_name(f"{stem.name}-omega.png")
    )


def train_pipeline(
    model: str,
    data: Path,
    out: Path,
    model_options: ModelOptions,
    options: TrainOptions,
    objective: str,
    preset: str | None = None,
    changes: dict[str, Any] | None = None,
    trackers: Sequence[str] = (),
    resume: bool = False,
    **training: Any,
) -> Comparison | None:
    """Trains into `out`. Returns the held-out comparison with constant guidance, given held-out data and a reward."""
    changes = changes or {}
    make_settings(objective, preset, **changes)  # all that can be refused quickly comes before any model loads
    device = processes.default_device()
    processes.on_first(lambda: _check_folder(out, resume))
    prepare_folder(Path(options.cache).expanduser())
    count = survey(data)
    own = None if options.reward in ("clip", "none") else import_reward(options.reward)
    accelerator = Accelerator(cpu=device.type == "cpu", log_with=list(trackers), project_dir=out) if trackers else None
    if accelerator and len(accelerator.log_with) < len(trackers):
        raise ModuleNotFoundError(f"a tracker is not installed: pip install {' '.join(trackers)}")

    backbone = load_backbone(model, model_options, largest_default=512)
    pipe = backbone.pipe
    rewarded = options.reward != "none"
    with_features = options.features == "clip" and (rewarded or objective == "rollout")
    clip = Clip(options.clip, device) if options.reward == "clip" or with_features else None
    cache, dataset, held_out, negative = _encode(backbone, data, options, count)
    negative = map_cond(lambda value: value.to(device), negative)

    judge = LatentJudge(backbone, cache, clip, own)
    models: dict[str, Any] = {
        "reward": judge.reward if rewarded else None,
        "features": judge.features if with_features else None,
    }
    changes = {"shift": backbone.shift(), "reward_batch_size": backbone.batch_for(REWARD_BATCH_AT_512, 32)} | changes
    settings = make_settings(objective, preset, **changes)
    facts = {
        name: value for name, value in dataclasses.asdict(options).items() if name not in ("cache", "negative_prompt")
    }
    facts |= {"resolution": backbone.size, "max_sequence_length": backbone.text_length, "data": dataset.digest}
    facts["weights"] = fingerprint(pipe.transformer)

    def on_step(figures: dict[str, float], schedule: NetworkSchedule) -> None:
        step = int(figures["step"])
        if accelerator:
            accelerator.log(figures, step=step)
        if step % settings.checkpoint_every == 0 or step == settings.steps:
            shown = held_out if len(held_out) else dataset
            _pictures(backbone, cache, shown, negative, settings, schedule, out / "pictures" / f"{step:06}")

    if accelerator:
        accelerator.init_trackers("fastguide", dataclasses.asdict(settings))
    schedule = train(
        backbone.velocity,
        dataset,
        negative=negative,
        objective=objective,
        preset=preset,
        device=device,
        out=out,
        resume=resume,
        held_out=held_out if len(held_out) and rewarded else None,
        provenance=Provenance(describe(pipe.transformer), None, options.negative_prompt, facts),
        on_step=on_step,
        **backbone.flow_options() | models | training | changes,
    )
    for tracker in accelerator.trackers if accelerator else ():
        tracker.finish()
    if len(held_out) < 4 or not rewarded:
        return None
    flow = Flow(backbone.velocity, negative, **backbone.flow_options())
    task = make_task(flow, held_out, device, compile=False, backend="auto", **models)
    return compare_with_constant(task, settings, schedule)
