"""What a pipeline's training does when it is told nothing: its reward, its cost, and what follows from its verdict."""

import json
import pkgutil

import pytest
import safetensors.torch
import torch

import fastguide as fg

pytest.importorskip("diffusers")
from fastguide.evaluation.verdict import Outcome, Verdict
from fastguide.training import held_out
from fastguide.training.settings import make_settings
from fastguide.workflows import rewards
from fastguide.workflows.options import PIPELINE_ROLLOUT, TrainOptions
from tests import tiny
from tests.pipelines.zoo import count_samples

QUICK = {"steps": 2, "batch_size": 8, "sampling_steps": 2, "probe_size": 4}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("defaults")
    tiny.write_dataset(root / "data", 40)
    return root, tiny.write_judge(root / "judge"), tiny.pipeline("sd3")


@pytest.fixture
def train(shared, tmp_path, monkeypatch):
    root, judge, pipe = shared
    monkeypatch.setattr("fastguide.evaluation.plots.save", lambda figure, path: None)  # the commands' tests draw
    places = {"out": tmp_path, "cache": root / "cache", "judge": str(judge)}
    return lambda **options: fg.train_pipeline(pipe, root / "data", **places | options)


@pytest.mark.parametrize("outcome", Outcome)
def test_out_holds_the_learned_schedule_unless_it_is_worse(outcome, train, shared, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Verdict, "outcome", lambda self: outcome)
    monkeypatch.setattr("fastguide.workflows.training.Clip", None)  # the defaults need none
    returned, worse = train(**QUICK), outcome is Outcome.WORSE
    assert f"The learned schedule {outcome.value}" in (shown := capsys.readouterr()).out
    assert all(stage in shown.err for stage in ("probing", "judging"))
    assert json.loads((tmp_path / "verdict.json").read_text())["outcome"] == outcome.name.lower()
    loaded = fg.load_schedule(tmp_path)
    assert repr(loaded) == repr(returned)
    assert isinstance(loaded, fg.Interval) == (tmp_path / "learned").exists() == worse
    if not worse:
        return
    learned = fg.load_schedule(tmp_path / "learned")
    assert loaded.at_strength(1).provenance == learned.provenance
    with fg.guide(shared[2], omega=loaded.at_strength(1)):
        assert tiny.call(shared[2]).isfinite().all()
    assert train(**QUICK, resume=True) == loaded
    assert torch.equal(fg.load_schedule(tmp_path / "learned").weights, learned.weights)


def test_the_verdict_gives_the_passes_that_each_schedule_ran(train, shared, tmp_path, monkeypatch):
    rows, counted, outcomes = count_samples(model := shared[2].transformer), [], held_out.outcomes

    def counting(*arguments, **options):
        rows.clear()
        result = outcomes(*arguments, **options)
        counted.append(sum(rows) / len(result[0]))
        return result

    monkeypatch.setattr(held_out, "outcomes", counting)
    train(**QUICK | {"sampling_steps": 6})
    model._forward_pre_hooks.clear()
    stated = [row["passes"] for row in json.loads((tmp_path / "verdict.json").read_text())["schedules"].values()]
    assert stated == [*counted[-9:], *counted[-12:-9]]
    assert stated[:2] == [6, 12]


def test_a_whole_command_stays_within_400_000_model_passes(train, shared, monkeypatch):
    """Each stage is counted in a short run, and scaled to its size by default. A backward pass counts as two."""
    passes, stages = [], []

    def count(_, inputs, output):
        passes.append(len(inputs[0]) * (3 if inputs[0].requires_grad else 1))

    def counted(target, scale):
        def run(*arguments, **options):
            first, result = len(passes), function(*arguments, **options)
            stages.append(scale * sum(passes[first:]))
            del passes[first:]
            return result

        function = pkgutil.resolve_name(target)
        monkeypatch.setattr(target, run)

    settings, short = make_settings("rollout", **PIPELINE_ROLLOUT), {"steps": 4, "probe_size": 8}
    counted("fastguide.training.trainer.Trainer.step", settings.steps / short["steps"])
    counted("fastguide.training.rollout.Rollout.calibrate", settings.probe_size / short["probe_size"])
    counted("fastguide.workflows.training.write_pictures", settings.steps / settings.checkpoint_every)
    counted("fastguide.workflows.judging.compare", TrainOptions.held_out / 8)
    with shared[2].transformer.register_forward_hook(count):
        train(**short, reward_batch_size=4)  # as at 512x512, where the features take one more pass
    assert len(stages) == 7
    assert 300_000 < sum(stages) + sum(passes) + rewards.FITTED_PAIRS + settings.reference_size <= 400_000


def test_a_released_run_resumes_with_the_defaults_that_it_had(train, tmp_path, monkeypatch):
    class Colours:
        def __init__(self, *_):
            self.embed_pixels = lambda images: images.mean((2, 3))
            self.embed_captions = lambda captions: torch.ones(len(captions), 3)

    monkeypatch.setattr("fastguide.workflows.training.Clip", Colours)
    given = {"steps": 1, "probe_size": 4, "judge": "none"}
    expected = train(reward="clip", features="clip", batch_size=6, sampling_steps=3, least_eta=0.0, **given)
    with safetensors.safe_open(path := tmp_path / "checkpoint.safetensors", "pt") as file:
        header = json.loads(file.metadata()["fastguide"])
    del header["identity"]["least_eta"]
    tensors = {k: v for k, v in safetensors.torch.load(path.read_bytes()).items() if not k.startswith("behaviour.")}
    path.write_bytes(safetensors.torch.save(tensors, {"fastguide": json.dumps(header)}))
    assert train(resume=True, **given).provenance == expected.provenance
    with pytest.raises(ValueError, match="reward was 'clip'"):
        train(resume=True, reward="captions", **given)


def test_a_checkpoint_cannot_name_code_to_run(train, tmp_path):
    (code := tmp_path / "own.py").write_text("def red(images, captions):\n    return images[:, 0].mean((1, 2))\n")
    train(**QUICK, reward=f"{code}:red", judge="none")
    code.write_text("raise SystemExit")
    with pytest.raises(ValueError, match="the reward is not what the run started with"):
        train(**QUICK, judge="none", resume=True)


def test_the_papers_objectives_keep_clip(train, monkeypatch):
    monkeypatch.setattr("fastguide.workflows.training.Clip", lambda name, device: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(preset="paper")
