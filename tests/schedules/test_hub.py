"""The Hub's client is a mock throughout, backed by a folder."""

import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

import fastguide as fg
from fastguide.schedules import DialSchedule, Provenance
from fastguide.schedules.notation import parse_schedule

huggingface_hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    root, client = tmp_path / "hub", create_autospec(huggingface_hub.HfApi)
    api = client.return_value
    api.create_repo.side_effect = lambda name, **_: SimpleNamespace(repo_id=name if "/" in name else f"me/{name}")
    api.file_exists.side_effect = lambda name, file: (root / name / file).exists()
    api.upload_folder.side_effect = lambda repo_id, folder_path, **_: shutil.copytree(
        folder_path, root / repo_id, dirs_exist_ok=True
    )
    download = create_autospec(huggingface_hub.snapshot_download, side_effect=lambda name, **_: root / name)
    monkeypatch.setattr(huggingface_hub, "HfApi", client)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return SimpleNamespace(root=root, api=api, download=download)


@pytest.fixture
def schedule():
    schedule = DialSchedule(4, window=0.5)
    training = {"objective": "rollout", "steps": 400, "reward": "/home/ada/secret-project/own.py:redness"}
    schedule.provenance = Provenance(
        {"class": "FluxTransformer2DModel"}, [4, 8, 8], "blurry\n```\n{source} %s", training
    )
    return schedule


@pytest.mark.parametrize("load", [fg.load_schedule, parse_schedule, lambda name: parse_schedule(f"{name}@0.8")])
def test_a_mistyped_path_loads_no_strangers_schedule(load, hub, schedule):
    schedule.save(hub.root / "runs/train")
    with pytest.raises(FileNotFoundError, match=r"runs.train does not exist.*hf://runs/train"):
        load("runs/train")
    hub.download.assert_not_called()
    assert torch.equal(load("hf://runs/train").weights, schedule.weights)


def test_a_pushed_schedule_loads_again_is_private_and_names_no_folder(hub, schedule):
    name = schedule.push_to_hub("guidance")
    assert name == "hf://me/guidance"
    assert hub.api.create_repo.call_args.kwargs["private"]
    loaded = fg.load_schedule(name)
    assert torch.equal(loaded.weights, schedule.weights)
    assert loaded.provenance.negative_prompt == schedule.provenance.negative_prompt
    assert not any(b"secret-project" in path.read_bytes() for path in (hub.root / "me/guidance").iterdir())

    card = huggingface_hub.ModelCard((hub.root / "me/guidance/README.md").read_text())
    assert card.data.library_name == "fastguide"
    assert all(fact in card.text for fact in (f'load_schedule("{name}")', "FluxTransformer2DModel", "own.py:redness"))
    assert sum(line.startswith("```") for line in card.text.splitlines()) == 4


def test_a_repository_keeps_its_own_card(hub):
    (hub.root / "me/model").mkdir(parents=True)
    (hub.root / "me/model/README.md").write_text("mine")
    assert fg.load_schedule(fg.Interval(3, 0.1, 0.6).push_to_hub("me/model")) == fg.Interval(3, 0.1, 0.6)
    assert (hub.root / "me/model/README.md").read_text() == "mine"


def test_a_schedule_says_what_it_is(schedule):
    text = repr(schedule.at_strength(0.8))
    facts = "DialSchedule(embedding_dim=4", "strength=0.8", "rollout objective for 400 steps", "FluxTransformer2DModel"
    assert all(fact in text for fact in facts)
