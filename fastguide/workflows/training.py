"""Learning a schedule for a pipeline from a folder of captioned images."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastguide.data import DEFAULT_ENCODING
from fastguide.data.samples import Source
from fastguide.data.split import digest, split
from fastguide.pipelines.identity import describe
from fastguide.pretrained.clip import Clip
from fastguide.runtime import processes
from fastguide.runtime.files import prepare_folder
from fastguide.runtime.fingerprints import fingerprint
from fastguide.runtime.locks import lock_folder
from fastguide.sampling.flow import Flow
from fastguide.schedules import NetworkSchedule, Provenance
from fastguide.training.held_out import Comparison, compare_with_constant
from fastguide.training.loop import make_task, samples_used, train
from fastguide.training.run_folder import refuse_occupied
from fastguide.training.settings import make_settings
from fastguide.workflows.backbone import Backbone, backbone_of
from fastguide.workflows.encoding import Encoded, encode
from fastguide.workflows.monitor import Trackers, refuse_foreign_pictures, write_pictures
from fastguide.workflows.options import LARGEST_REWARD_BATCH, REWARD_BATCH_AT_512, BackboneOptions, TrainOptions
from fastguide.workflows.placement import GIB, frozen
from fastguide.workflows.rewards import ImageReward, LatentJudge, import_reward, try_reward

TRAINING_MEMORY = 15 * GIB  # for the reward's decoding and a batch, by estimate


@dataclass(frozen=True)
class Job:
    """All that `fastguide train` or `fg.train_pipeline` was asked for, apart from the pipeline."""

    data: Path
    out: Path
    objective: str
    preset: str | None = None
    changes: dict[str, Any] = field(default_factory=dict)  # to the objective's settings
    backbone: BackboneOptions = field(default_factory=BackboneOptions)
    options: TrainOptions = field(default_factory=TrainOptions)
    own_reward: ImageReward | None = None  # in place of the one that `options` names
    encoding: str = DEFAULT_ENCODING
    trackers: Sequence[str] = ()
    resume: bool = False
    loop: dict[str, Any] = field(default_factory=dict)  # further arguments of `fg.train`, such as seed and compile


class Outcome(NamedTuple):
    schedule: NetworkSchedule
    comparison: Comparison | None  # with constant guidance on held-out data, where there can be one

    def summary(self) -> str:
        if (comparison := self.comparison) is None:
            return "It was NOT compared with constant guidance, which needs 4 held-out samples and a reward."
        points = {f"constant {omega:g}": point for omega, point in comparison.constants.items()}
        points["learned"] = comparison.learned
        header = f"{f'on {comparison.samples} held-out prompts':<28}{'reward':>10}{'distance':>12}"
        rows = [f"{name:<28}{point.reward:>10.4f}{point.distance:>12.4g}" for name, point in points.items()]
        caveat = "These are training's own judges. For others, with intervals: fastguide eval."
        return "\n".join(["", header, *rows, "", comparison.verdict(), caveat])


@contextlib.contextmanager
def _holding(out: Path, resume: bool) -> Iterator[None]:
    """Claims `out` for the whole command, so that a second run is refused before it loads or encodes anything."""
    with contextlib.ExitStack() as locks:

        def claim() -> None:
            prepare_folder(out)
            locks.enter_context(lock_folder(out, ".command.lock"))
            with lock_folder(out):
                refuse_occupied(out, resume)
                refuse_foreign_pictures(out)

        processes.on_first(claim)
        yield


def _provenance(backbone: Backbone, options: TrainOptions, data: Encoded) -> Provenance:
    facts = {key: value for key, value in dataclasses.asdict(options).items() if key != "cache"}
    facts |= {"resolution": backbone.size, "max_sequence_length": backbone.text_length}
    facts["data"] = digest(data.training.picks, data.held_out.picks)
    facts |= {"dtype": str(backbone.pipe.transformer.dtype), "weights": fingerprint(backbone.pipe.transformer)}
    return Provenance(describe(backbone.pipe.transformer), None, facts.pop("negative_prompt"), facts)


def _learn(job: Job, backbone: Backbone, data: Encoded, models: dict[str, Any], tracking: Trackers) -> Outcome:
    """`models` are the reward and the features of latents."""
    provenance, rewarded = _provenance(backbone, job.options, data), models["reward"] is not None
    reward_batch_size = backbone.batch_for(REWARD_BATCH_AT_512, LARGEST_REWARD_BATCH)
    changes: dict[str, Any] = {"shift": backbone.shift(), "reward_batch_size": reward_batch_size} | job.changes
    settings = make_settings(job.objective, job.preset, **changes)

    def on_step(figures: dict[str, float], schedule: NetworkSchedule) -> None:
        tracking.log(figures)
        if (step := int(figures["step"])) % settings.checkpoint_every == 0 or step == settings.steps:
            write_pictures(backbone, data.held_out or data.training, data.negative, settings, schedule, job.out, step)

    with backbone.turn_of("transformer", TRAINING_MEMORY):
        with tracking.running(settings):
            schedule = train(
                backbone.velocity,
                data.training,
                negative=data.negative,
                objective=job.objective,
                preset=job.preset,
                device=backbone.device,
                out=job.out,
                resume=job.resume,
                held_out=data.held_out if data.held_out and rewarded else None,
                provenance=provenance,
                on_step=on_step,
                **backbone.flow_options() | models | job.loop | changes,
            )
        if len(data.held_out) < 4 or not (rewarded or job.objective == "rollout"):
            return Outcome(schedule, None)
        flow = Flow(backbone.velocity, data.negative, **backbone.flow_options())
        task = make_task(flow, data.held_out, backbone.device, compile=False, backend="auto", **models)
        return Outcome(schedule, compare_with_constant(task, settings, schedule))


def run_job(job: Job, load: Callable[[], Any], device: torch.device) -> Outcome:
    """Trains on the pipeline that `load` returns. All that can be refused without it is refused before it is called."""
    options, cache = job.options, Path(job.options.cache).expanduser()
    used = samples_used(job.objective, make_settings(job.objective, job.preset, **job.changes))
    with _holding(job.out, job.resume), contextlib.ExitStack() as undo:
        prepare_folder(cache)
        own = job.own_reward or (None if options.reward in ("clip", "none") else import_reward(options.reward))
        tracking = Trackers(job.trackers, job.out, device)
        source = Source(job.data, job.encoding, exclude=(cache,))
        chosen = processes.on_first(lambda: split(source, min(used, options.max_samples or used), options.held_out))

        undo.enter_context(frozen(pipe := load()))
        backbone = backbone_of(pipe, device, job.backbone, largest_default=512)
        if own is not None:
            try_reward(own, backbone.size, device)
        rewarded = options.reward != "none"
        with_features = options.features == "clip" and (rewarded or job.objective == "rollout")
        clip = Clip(options.clip, device) if options.reward == "clip" or with_features else None
        data = encode(backbone, source, chosen, options.negative_prompt, cache)

        judge = LatentJudge(backbone, data.training.cache, clip, own)
        models = {"reward": judge.reward if rewarded else None, "features": judge.features if with_features else None}
        return _learn(job, backbone, data, models, tracking)
