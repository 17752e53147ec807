import errno
import json
import math
import signal
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import TensorDataset

import fastguide as fg
from fastguide.runtime.interrupts import STOCK_HANDLERS
from fastguide.runtime.locks import lock_folder
from fastguide.training.settings import OBJECTIVES
from tests.training.rig import PROBLEM

SHORT = {"objective": "gan", "steps": 6, "batch_size": 8, "checkpoint_every": 2, "sampling_steps": 4, "warmup_steps": 0}


def train(velocity=PROBLEM.velocity, dataset=PROBLEM.dataset, **options):
    return fg.train(velocity, dataset, **{"negative": PROBLEM.negative, "progress": False} | SHORT | options)


def test_a_seed_decides_the_run_and_the_global_stream_is_left_alone():
    before = torch.get_rng_state()
    first = train()
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(123)
    assert torch.equal(train().weights, first.weights)
    assert not torch.equal(train(seed=1).weights, first.weights)


def test_the_backbone_and_the_reward_get_no_gradient():
    gain = torch.ones((), requires_grad=True)
    train(lambda *inputs: gain * PROBLEM.velocity(*inputs), reward=lambda *inputs: gain * PROBLEM.reward(*inputs))
    assert gain.grad is None


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("source", ["velocity", "reward"])
def test_a_nan_stops_the_run_with_its_cause_and_the_last_good_weights(source, objective, tmp_path):
    good = []
    models = {"velocity": PROBLEM.velocity, "reward": PROBLEM.reward}
    model = models[source]
    models[source] = lambda *inputs: model(*inputs) * (math.nan if len(good) == 3 else 1)
    with pytest.raises(fg.TrainingDiverged, match=f"{source[:6]}.* at step 4") as caught:
        train(**models, objective=objective, out=tmp_path, on_step=lambda _, s: good.append(s.weights.clone()))
    assert torch.equal(caught.value.schedule.weights, good[-1])
    assert torch.equal(fg.load_schedule(tmp_path).weights, good[-1])


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("stop", [1, 3])
def test_an_interrupted_run_resumes_to_the_same_bits(objective, stop, tmp_path):
    def interrupt(figures, schedule):
        if figures["step"] == stop:
            raise KeyboardInterrupt

    options = {"objective": objective, "reward": PROBLEM.reward}
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, on_step=interrupt, **options)
    assert torch.equal(train(out=tmp_path, resume=True, **options).weights, train(**options).weights)
    log = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in log] == [1, 2, 3, 4, 5, 6]


@pytest.fixture
def stock_signals():
    """A background job starts with SIGINT ignored."""
    before = {number: signal.signal(number, handler) for number, handler in STOCK_HANDLERS.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.usefixtures("stock_signals")
@pytest.mark.parametrize(
    ("objective", "number", "ending", "message"),
    [
        ("gan", signal.SIGINT, KeyboardInterrupt, "step 3 is saved"),
        ("rollout", signal.SIGINT, KeyboardInterrupt, "step 3 is saved"),
        ("rollout", signal.SIGTERM, SystemExit, "143"),
    ],
)
def test_a_signal_finishes_the_step_and_saves_it(objective, number, ending, message, tmp_path):
    steps, options = [], {"objective": objective, "reward": PROBLEM.reward, "checkpoint_every": 100}

    def velocity(*inputs):
        if steps == [1, 2] and signal.getsignal(number) is not STOCK_HANDLERS[number]:
            signal.raise_signal(number)
        return PROBLEM.velocity(*inputs)

    def note(figures, schedule):
        steps.append(figures["step"])

    with pytest.raises(ending, match=message):
        train(velocity, out=tmp_path, on_step=note, **options)
    assert signal.getsignal(number) is STOCK_HANDLERS[number]
    assert torch.equal(train(out=tmp_path, resume=True, on_step=note, **options).weights, train(**options).weights)
    assert steps == [1, 2, 4, 5, 6]


@pytest.mark.usefixtures("stock_signals")
def test_an_ignored_signal_stays_ignored_and_a_late_one_is_not_lost(tmp_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    train(out=tmp_path / "a", on_step=lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train(out=tmp_path / "b", on_step=lambda figures, _: figures["step"] < 6 or signal.raise_signal(signal.SIGTERM))
    assert torch.equal(fg.load_schedule(tmp_path / "a").weights, fg.load_schedule(tmp_path / "b").weights)


def test_slow_steps_are_saved_between_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr("fastguide.training.run_folder.SECONDS_BETWEEN_SAVES", 0)
    steps = []
    with pytest.raises(ZeroDivisionError):
        train(out=tmp_path, checkpoint_every=100, on_step=lambda figures, _: 1 / (figures["step"] - 4))
    train(out=tmp_path, checkpoint_every=100, resume=True, on_step=lambda figures, _: steps.append(figures["step"]))
    assert steps == [5, 6]


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(tmp_path, monkeypatch):
    def fill_up(figures, schedule):
        if figures["step"] == 3:
            monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))

    with pytest.raises(OSError, match=r"cannot write .*checkpoint.safetensors: No space left"):
        train(out=tmp_path, on_step=fill_up)
    monkeypatch.undo()
    assert not list(tmp_path.glob(".*.safetensors"))
    assert torch.equal(train(out=tmp_path, resume=True).weights, train().weights)


@pytest.mark.parametrize("reward", [lambda x, cond: x.sum(), lambda x, cond: x.flatten(1).sum(1) * math.nan])
def test_a_bad_reward_is_found_before_the_first_step(reward):
    with pytest.raises((ValueError, fg.TrainingDiverged), match="reward"):
        train(reward=reward, head_start=0.9, on_step=pytest.fail)


@pytest.mark.parametrize(("options", "objective"), [({}, "rollout"), ({"preset": "paper"}, "gan")])
def test_the_default_objective(options, objective):
    assert train(objective=None, steps=1, **options).provenance.training["objective"] == objective


def test_a_run_is_never_overwritten(tmp_path):
    first = train(out=tmp_path)
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(out=tmp_path, seed=1)
    with pytest.raises(ValueError, match="seed was 0"):
        train(out=tmp_path, seed=1, resume=True)
    with lock_folder(tmp_path), pytest.raises(FileExistsError, match="another run"):
        train(out=tmp_path, resume=True)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="truncated"):
        train(out=tmp_path, resume=True)
    loaded = fg.load_schedule(tmp_path)
    assert torch.equal(loaded.weights, first.weights)
    assert (loaded.provenance.latent_shape, loaded.provenance.training["steps"]) == ([2, 8, 8], 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "vae"}, "objective must be one of"),
        ({"preset": "large"}, "preset must be one of"),
        ({"objective": "rollout", "preset": "paper"}, "presets are for the paper's objectives"),
        ({"learning_rate": 1}, "no setting learning_rate"),
        ({"steps": 0}, "steps must lie in"),
        ({"lr": math.nan}, "lr must lie in"),
        ({"objective": "rollout", "dataset": [PROBLEM.dataset[0]]}, "more than one sample"),
        ({"dataset": []}, "dataset is empty"),
        ({"dataset": TensorDataset(torch.ones(4, 2))}, r"pair \(latent, cond\)"),
        ({"negative": torch.zeros(5)}, "negative is one cond"),
        ({"velocity": lambda x, s, cond: x.flatten(1)}, "velocity returned shape"),
        ({"reward": lambda x, cond: x.sum()}, "reward returned shape"),
        ({"reward": lambda x, cond: cond[:, 0]}, "reward has no gradient"),
        ({"cuda_graph": True}, "needs a GPU"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**options)
