"""A run's folder takes up the same run, wherever it goes on, and nothing else."""

import json

import pytest
import torch
from torch.utils.data import TensorDataset

import fastguide as fg
from fastguide.training.behaviour import first_change
from tests.gaussians import Gaussians

PROBLEM, OTHER = Gaussians(count=256), Gaussians(count=256, seed=1)
LATENTS, CONDS = PROBLEM.dataset.tensors


def train(out, **changes):
    inputs = {"velocity": PROBLEM.velocity, "dataset": PROBLEM.dataset, "negative": PROBLEM.negative}
    inputs |= {"reward": PROBLEM.reward, "features": lambda x: x.flatten(1), "held_out": PROBLEM.dataset}
    settings = {"objective": "mmd-sc", "steps": 1, "batch_size": 8, "sampling_steps": 2, "progress": False}
    return fg.train(**inputs | settings | changes, out=out, resume=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("run"))
    return out


def rounded(function):
    return lambda *inputs: function(*inputs).bfloat16().float()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("data", {"dataset": OTHER.dataset}),
        ("data", {"dataset": TensorDataset(LATENTS.index_add(0, torch.tensor([77]), LATENTS[:1]), CONDS)}),
        ("data", {"dataset": TensorDataset(LATENTS, CONDS.roll(1, 1))}),
        ("held-out data", {"held_out": OTHER.dataset}),
        ("held-out data", {"held_out": None}),
        ("negative", {"negative": torch.full((4,), 0.25)}),
        ("embed", {"embed": lambda cond: cond.flip(1)}),
        ("model", {"velocity": OTHER.velocity}),
        ("model", {"velocity": lambda *inputs: 1.03 * PROBLEM.velocity(*inputs)}),
        ("adjust", {"adjust": lambda guided, v_cond: guided.clamp(-1, 1)}),
        ("reward", {"reward": lambda *inputs: -PROBLEM.reward(*inputs)}),
        ("features", {"features": lambda x: x.flatten(1).tanh()}),
    ],
)
def test_anything_else_is_refused_by_name(name, change, finished):
    before = {path: path.read_bytes() for path in finished.glob("[!.]*")}
    with pytest.raises(ValueError, match=f"the {name} is not what the run started with"):
        train(finished, **change)
    assert {path: path.read_bytes() for path in finished.glob("[!.]*")} == before


def test_rounding_is_not_a_change(finished, monkeypatch):
    data = TensorDataset(LATENTS.bfloat16().float(), CONDS)
    train(finished, dataset=data, velocity=rounded(PROBLEM.velocity), reward=rounded(PROBLEM.reward))

    def drifting(*inputs):  # as a deep network in half precision does on another GPU
        return (v := PROBLEM.velocity(*inputs)) * (1 + 0.02 * (1000 * v).sin())

    monkeypatch.setattr("fastguide.training.behaviour._machine", lambda device: "another")
    train(finished, velocity=drifting)
    with pytest.raises(ValueError, match="the model is not"):
        train(finished, velocity=OTHER.velocity)


def test_random_augmentation_is_not_a_change(tmp_path):
    class Jittered(TensorDataset):
        def __getitem__(self, index):
            latent, cond = super().__getitem__(index)
            return latent + 0.05 * torch.randn_like(latent), cond

    torch.manual_seed(7)  # under the problem's own seed the first jitter would be a class's mean
    for _ in range(2):
        train(tmp_path, dataset=Jittered(LATENTS, CONDS))
    with pytest.raises(ValueError, match="the data is not"):
        train(tmp_path, dataset=Jittered(*OTHER.dataset.tensors))


@pytest.mark.parametrize(("before", "change"), [(1.1, None), (2.0, "reward")])
def test_two_looks_that_agree_by_chance_do_not_hide_that_a_reward_is_random(before, change):
    looks = ({"reward": torch.full((1, 1, 1), value)} for value in (before, 1.0, 1.0, 0.9, 1.05))
    assert first_change(next(looks), next(looks), True, looks.__next__) == change


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.jsonl", '{"step": 1, "loss": 0.5}\n'),
        ("metrics.jsonl", '{"step": 1, "loss": 0.5}'),
        ("metrics.jsonl", "loss 0.5"),
        ("schedule.safetensors", "mine"),
        ("schedule.json", "{}"),
        ("checkpoint.safetensors", "mine"),
        (".lock", "1234"),
    ],
)
def test_another_tools_file_is_never_replaced(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises((FileExistsError, ValueError), match=f"{name}|holds a schedule"):
        train(tmp_path)
    assert (tmp_path / name).read_text() == content


def test_the_log_of_a_run_that_was_killed_before_its_first_checkpoint_is_ours(finished, tmp_path):
    (tmp_path / "metrics.jsonl").write_text((finished / "metrics.jsonl").read_text() + '{"step": 2, "om')
    train(tmp_path)
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["step"] == 1
