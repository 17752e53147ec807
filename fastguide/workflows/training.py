"""Learning a schedule for a pipeline from a folder of captioned images."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastguide.data import DEFAULT_ENCODING, NoImages
from fastguide.data.prompts import read_prompts
from fastguide.data.samples import Source
from fastguide.data.split import Split, digest, split
from fastguide.evaluation.verdict import Outcome, Verdict, name_of
from fastguide.hosts.diffusers.identity import describe
from fastguide.pretrained.clip import Clip
from fastguide.runtime import processes
from fastguide.runtime.files import prepare_folder
from fastguide.runtime.fingerprints import fingerprint
from fastguide.runtime.locks import lock_folder
from fastguide.sampling.flow import Flow
from fastguide.schedules import Interval, NetworkSchedule, Provenance, Schedule
from fastguide.training.loop import make_task, samples_used, train
from fastguide.training.run_folder import refuse_occupied, started_with
from fastguide.training.settings import Settings, make_settings
from fastguide.workflows import judging
from fastguide.workflows.backbone import Backbone, backbone_of
from fastguide.workflows.encoding import Encoded, encode
from fastguide.workflows.monitor import Trackers, refuse_foreign_pictures, write_pictures
from fastguide.workflows.options import (
    LARGEST_REWARD_BATCH,
    NAMED_REWARDS,
    PIPELINE_ROLLOUT,
    REWARD_BATCH_AT_512,
    BackboneOptions,
    TrainOptions,
)
from fastguide.workflows.placement import GIB, frozen
from fastguide.workflows.rewards import ImageReward, Teachers, import_reward, try_reward

TRAINING_MEMORY = 15 * GIB  # for the reward's decoding and a batch, by estimate


@dataclass(frozen=True)
class Job:
    """All that `fastguide train` or `fg.train_pipeline` was asked for, apart from the pipeline."""

    data: Path | Sequence[Any]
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


class Result(NamedTuple):
    schedule: Schedule  # the one that the output folder holds
    verdict: Verdict | None

    def summary(self, out: Path) -> str:
        if self.verdict is None:
            reason = f"which needs a judge and {judging.FEWEST_PROMPTS} held-out images"
            return f"The schedule is in {out}.\nIt was NOT compared with hand-set schedules, {reason}."
        lines = ["", self.verdict.summary(), f"The schedule is in {out}."]
        if isinstance(self.schedule, Interval):
            kept = f"The learned one is in {out / judging.LEARNED_FOLDER}."
            lines[-1] = f"So the schedule in {out} is hand-set: {name_of(self.schedule)}. {kept}"
        elif self.verdict.outcome() is Outcome.UNCLEAR:
            lines.append("Either will do. To tell them apart, train again with more --held-out images.")
        return "\n".join([*lines, f"Next, look at its pictures: fastguide sample MODEL --schedule {out} --prompt ..."])


def _with_defaults(job: Job) -> Job:
    """Fills in the defaults that depend on the objective. A resumed run has those that it was started with."""
    rollout = job.objective == "rollout"
    started = processes.on_first(lambda: started_with(job.out)) if job.resume else {}
    if started.get("objective") != job.objective:
        started = {}
    named = {"reward": "captions", "features": "backbone"} if rollout else {"reward": "clip", "features": "clip"}
    named["features"] = started.get("features", named["features"])
    if started.get("reward") in NAMED_REWARDS:  # and never code, which only the user may name
        named["reward"] = started["reward"]
    chosen: dict[str, Any] = {name: value for name, value in named.items() if getattr(job.options, name) == "auto"}
    source = vars(make_settings(job.objective)) | started if started else PIPELINE_ROLLOUT
    changes = {name: source[name] for name in PIPELINE_ROLLOUT if rollout}
    return dataclasses.replace(job, options=dataclasses.replace(job.options, **chosen), changes=changes | job.changes)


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
                judging.refuse_foreign_verdict(out)

        processes.on_first(claim)
        yield


def _split(source: Source, wanted: int, held_out: int) -> Split:
    try:
        return split(source, wanted, held_out)
    except NoImages as error:
        with contextlib.suppress(ValueError, OSError):
            if isinstance(source.data, Path) and read_prompts(source.data, source.encoding):
                error.args = (
                    f"{error}. Prompts alone will not do, since a schedule is learned by comparing the model's "
                    "pictures with real ones. A plan needs no pictures: see `fastguide calibrate`",
                )
        raise


def _provenance(backbone: Backbone, options: TrainOptions, data: Encoded) -> Provenance:
    facts = {key: value for key, value in dataclasses.asdict(options).items() if key not in ("cache", "judge")}
    facts |= {"resolution": backbone.size, "max_sequence_length": backbone.text_length}
    facts["data"] = digest(data.training.picks, data.held_out.picks)
    facts |= {"dtype": str(backbone.pipe.transformer.dtype), "weights": fingerprint(backbone.pipe.transformer)}
    return Provenance(describe(backbone.pipe.transformer), None, facts.pop("negative_prompt"), facts)


def _learn(
    job: Job, backbone: Backbone, data: Encoded, settings: Settings, tracking: Trackers, **arguments: Any
) -> NetworkSchedule:
    """`arguments` are further ones of `fg.train`."""

    def on_step(figures: dict[str, float], schedule: NetworkSchedule) -> None:
        tracking.log(figures)
        if (step := int(figures["step"])) % settings.checkpoint_every == 0 or step == settings.steps:
            write_pictures(backbone, data.held_out or data.training, data.negative, settings, schedule, job.out, step)

    with tracking.running(settings):
        return train(
            backbone.velocity,
            data.training,
            negative=data.negative,
            objective=job.objective,
            device=backbone.device,
            out=job.out,
            resume=job.resume,
            held_out=data.held_out if data.held_out and arguments["reward"] else None,
            on_step=on_step,
            **backbone.flow_options() | arguments | job.loop | dataclasses.asdict(settings),
        )


def run_job(
    job: Job, load: Callable[[], Any], device: torch.device, check: Callable[[], None] = lambda: None
) -> Result:
    """Trains on the pipeline that `load` returns. All that can be refused without it is refused before it is called.

    `check` may refuse the model, before any data is read.
    """
    job = _with_defaults(job)
    options, cache = job.options, Path(job.options.cache).expanduser()
    used = samples_used(job.objective, make_settings(job.objective, job.preset, **job.changes))
    with _holding(job.out, job.resume), contextlib.ExitStack() as undo:
        check()
        prepare_folder(cache)
        reward = job.own_reward or (
            options.reward if options.reward in NAMED_REWARDS else import_reward(options.reward)
        )
        features = options.features if job.objective == "rollout" else "latents"  # the others measure no distance
        tracking = Trackers(job.trackers, job.out, device)
        source = Source(job.data, job.encoding, exclude=(cache,))
        chosen = processes.on_first(lambda: _split(source, min(used, options.max_samples or used), options.held_out))
        judged = options.judge != "none" and len(chosen.held_out) >= judging.FEWEST_PROMPTS
        judge = judging.Dinov2Judge(options.judge) if judged else None

        undo.enter_context(frozen(pipe := load()))
        backbone = backbone_of(pipe, device, job.backbone, largest_default=512)
        if callable(reward):
            try_reward(reward, backbone.size, device)
        clip = Clip(options.clip, device) if "clip" in (reward, features) else None
        data = encode(backbone, source, chosen, options.negative_prompt, cache)
        provenance = _provenance(backbone, options, data)

        undo.enter_context(backbone.turn_of("transformer", TRAINING_MEMORY))
        reward_batch_size = backbone.batch_for(REWARD_BATCH_AT_512, LARGEST_REWARD_BATCH)
        fitted: dict[str, Any] = {"shift": backbone.shift(), "reward_batch_size": reward_batch_size}
        settings = make_settings(job.objective, job.preset, **fitted | job.changes)
        flow, shown = Flow(backbone.velocity, data.negative, **backbone.flow_options()), processes.rank() == 0
        task = make_task(
            flow, data.training, device, reward=None, features=None, compile=False, backend="auto", progress=shown
        )
        teachers = Teachers(backbone, task, settings, clip)
        models = {"reward": teachers.reward(reward, data.training.cache), "features": teachers.features(features)}
        learned = _learn(job, backbone, data, settings, tracking, provenance=provenance, **models)
        if judge is None or min(len(data.held_out), len(data.training)) < judging.FEWEST_PROMPTS:
            return Result(learned, None)
        verdict = judging.compare(judge, backbone, task, data.held_out, settings, learned)
        return Result(judging.settle(verdict, learned, job.out), verdict)
