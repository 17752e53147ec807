"""Learning a schedule for a pipeline from a folder of captioned images."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastguide.data.cache import EncodedDataset, EncodingCache
from fastguide.data.sources import survey
from fastguide.pipelines.identity import describe
from fastguide.pretrained.clip import Clip
from fastguide.runtime import processes
from fastguide.runtime.files import prepare_folder
from fastguide.runtime.fingerprints import fingerprint
from fastguide.runtime.locks import lock_folder
from fastguide.sampling.flow import Cond, Flow, map_cond
from fastguide.schedules import NetworkSchedule, Provenance
from fastguide.training.held_out import Comparison, compare_with_constant
from fastguide.training.loop import make_task, train
from fastguide.training.run_folder import refuse_occupied
from fastguide.training.settings import make_settings
from fastguide.workflows.backbone import Backbone, load_backbone
from fastguide.workflows.monitor import Trackers, write_pictures
from fastguide.workflows.options import ModelOptions, TrainOptions
from fastguide.workflows.rewards import LatentJudge, import_reward, try_reward

# Decoding with a gradient takes about 3.3 GiB an image at 512x512, so four fit a 24 GB card beside a 1B backbone.
REWARD_BATCH_AT_512 = 4


@contextlib.contextmanager
def _holding(out: Path, resume: bool) -> Iterator[None]:
    """Claims `out` for the whole command, so that a second run is refused before it loads or encodes anything."""
    with contextlib.ExitStack() as locks:

        def claim() -> None:
            prepare_folder(out)
            locks.enter_context(lock_folder(out, ".command.lock"))
            with lock_folder(out):
                refuse_occupied(out, resume)

        processes.on_first(claim)
        yield


def _encode(
    backbone: Backbone, data: Path, options: TrainOptions, count: int
) -> tuple[EncodedDataset, EncodedDataset, Cond]:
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
    return training, held_out, map_cond(lambda value: value.to(backbone.device), negative)


def _provenance(backbone: Backbone, options: TrainOptions, dataset: EncodedDataset) -> Provenance:
    facts = {key: value for key, value in dataclasses.asdict(options).items() if key != "cache"}
    facts |= {"resolution": backbone.size, "max_sequence_length": backbone.text_length, "data": dataset.digest}
    facts["weights"] = fingerprint(backbone.pipe.transformer)
    return Provenance(describe(backbone.pipe.transformer), None, facts.pop("negative_prompt"), facts)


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
    """Trains into `out`. Returns the held-out comparison with constant guidance, where there can be one."""
    make_settings(objective, preset, **changes or {})  # all that can be refused quickly comes before any model loads
    device = processes.default_device()
    with _holding(out, resume):
        prepare_folder(Path(options.cache).expanduser())
        count = survey(data)
        own = None if options.reward in ("clip", "none") else import_reward(options.reward)
        tracking = Trackers(trackers, out, device)

        backbone = load_backbone(model, model_options, largest_default=512)
        if own is not None:
            try_reward(own, backbone.size, device)
        rewarded = options.reward != "none"
        with_features = options.features == "clip" and (rewarded or objective == "rollout")
        clip = Clip(options.clip, device) if options.reward == "clip" or with_features else None
        dataset, held_out, negative = _encode(backbone, data, options, count)

        judge = LatentJudge(backbone, dataset.cache, clip, own)
        models: dict[str, Any] = {
            "reward": judge.reward if rewarded else None,
            "features": judge.features if with_features else None,
        }
        fitted = {"shift": backbone.shift(), "reward_batch_size": backbone.batch_for(REWARD_BATCH_AT_512, 32)}
        changes = fitted | (changes or {})
        settings = make_settings(objective, preset, **changes)

        def on_step(figures: dict[str, float], schedule: NetworkSchedule) -> None:
            tracking.log(figures)
            if (step := int(figures["step"])) % settings.checkpoint_every == 0 or step == settings.steps:
                write_pictures(backbone, held_out or dataset, negative, settings, schedule, out / f"pictures/{step:06}")

        tracking.start(settings)
        schedule = train(
            backbone.velocity,
            dataset,
            negative=negative,
            objective=objective,
            preset=preset,
            device=device,
            out=out,
            resume=resume,
            held_out=held_out if held_out and rewarded else None,
            provenance=_provenance(backbone, options, dataset),
            on_step=on_step,
            **backbone.flow_options() | models | training | changes,
        )
        tracking.finish()
    if len(held_out) < 4 or not (rewarded or objective == "rollout"):
        return None
    flow = Flow(backbone.velocity, negative, **backbone.flow_options())
    task = make_task(flow, held_out, device, compile=False, backend="auto", **models)
    return compare_with_constant(task, settings, schedule)
