"""Plans on disk."""

import json
import math
from unittest.mock import MagicMock

import pytest
import torch

import fastguide as fg
from tests.plans.test_plans import calibrated, run


@pytest.fixture(scope="module")
def plan():
    plan = calibrated(steps=12)
    run(0, count=2, calibrate=plan, steps=9, omega=0.0)
    return plan.at_speed(3)


def test_a_loaded_plan_gives_the_same_samples_and_can_learn_more(plan, tmp_path):
    plan.save(tmp_path)
    loaded = fg.load_plan(tmp_path)
    assert repr(loaded) == "<Plan at speed 3, 18 samples of 9, 12 steps>"
    assert torch.equal(run(plan=loaded, steps=12)[0], run(plan=plan, steps=12)[0])
    run(calibrate=loaded, count=2, steps=12)
    assert (loaded.samples, len(loaded.recordings)) == (20, 2)


def settings(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


def recording(**changes):
    return lambda content: settings(recordings=[json.loads(content)["recordings"][0] | changes])(content)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("plan.json", lambda content: content[:50], "truncated"),
        ("plan.json", lambda content: b"[1]", "fastguide did not write it"),
        ("plan.json", lambda content: b'{"format_version": 1}', "not a plan"),
        ("plan.json", settings(format_version=3), "newer than this release"),
        ("plan.json", settings(recordings=[]), "empty"),
        ("plan.json", recording(steps=3), "damaged"),
        *[("plan.json", recording(samples=bad), "damaged") for bad in (math.inf, math.nan, 0, 1.5, True, 10**400)],
        *[("plan.json", recording(churn=bad), "damaged") for bad in (math.inf, -1, 1.0)],
        ("plan.json", recording(learned=[]), "damaged"),
        ("plan.json", settings(recordings=7), "not a plan"),
        ("plan.json", settings(speed="fast"), "speed"),
        ("plan.json", settings(backbone=3), "backbone"),
        ("plan.safetensors", lambda content: content[:-8], "truncated"),
        ("plan.safetensors", lambda content: content[:-1] + b"!", "from another plan"),
    ],
)
def test_a_bad_file_gets_one_line(plan, file, damage, message, tmp_path):
    plan.save(tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=rf"^cannot load the plan in .*{message}.*$"):
        fg.load_plan(tmp_path)


def test_neither_a_schedule_nor_a_missing_folder_is_a_plan(tmp_path):
    fg.Constant(2).save(tmp_path)
    with pytest.raises(FileNotFoundError, match="not a plan's folder"):
        fg.load_plan(tmp_path)
    with pytest.raises(FileNotFoundError, match="write hf://nobody/plan"):
        fg.load_plan("nobody/plan")
    with pytest.raises(ValueError, match="empty"):
        fg.Plan().save(tmp_path)


def test_push_to_hub_uploads_a_plan_that_loads_and_its_card(plan, monkeypatch):
    hub, api, seen = pytest.importorskip("huggingface_hub"), MagicMock(), []
    api.create_repo.return_value.repo_id, api.file_exists.return_value = "me/plan", False
    api.upload_folder = lambda folder_path, **_: seen.extend(
        [fg.load_plan(folder_path).samples, (folder_path / "README.md").read_text()]
    )
    monkeypatch.setattr(hub, "HfApi", lambda token: api)
    assert plan.push_to_hub("me/plan") == "hf://me/plan"
    assert seen[0] == 18
    assert 'fg.load_plan("hf://me/plan")' in seen[1]
