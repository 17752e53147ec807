"""What users stored with each release still opens, whole."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fastguide as fg
from fastguide.plans import storage
from fastguide.schedules import base
from fastguide.training import run_folder
from fastguide.training.trainer import Trainer
from tests.stored import write_plan
from tests.stored.write import FIXED, RUNS, train, weights_of


@pytest.fixture(scope="module", params=range(1, max(base.FORMAT_VERSION, run_folder.FORMAT_VERSION) + 1))
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}.tar.xz"), root, filter="data")
    return root


@pytest.mark.parametrize("name", [*FIXED, *RUNS])
def test_a_schedule_gives_the_weights_that_it_gave(name, stored):
    schedule = fg.load_schedule(stored / "schedules" / name)
    expected = torch.tensor(json.loads((stored / "weights.json").read_text())[name])
    torch.testing.assert_close(weights_of(schedule), expected, atol=1e-4, rtol=1e-4)
    assert schedule.provenance.training.get("objective") == RUNS.get(name, {}).get("objective")


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_is_taken_up_whole_and_the_run_goes_on(name, stored, monkeypatch):
    folder, states, step = stored / "runs" / name, {}, Trainer.step
    saved = safetensors.torch.load((folder / "checkpoint.safetensors").read_bytes())

    def noting(trainer, number, *batch):
        states[number] = {key: value.clone() for key, value in trainer.state().items()}
        return step(trainer, number, *batch)

    monkeypatch.setattr(Trainer, "step", noting)
    train(name, folder, resume=True)
    assert list(states) == [2, 3]
    torch.testing.assert_close(states[2], saved, atol=0, rtol=0)


@pytest.mark.parametrize("version", range(1, storage.FORMAT_VERSION + 1))
def test_a_plan_holds_what_it_recorded_and_still_saves_passes(version):
    plan, fresh = fg.load_plan(Path(__file__).with_name(f"plan-{version}")), fg.Plan()
    stock = write_plan.run(calibrate=fresh)
    assert repr(plan) == f"<Plan at speed 2, {16 if version == 1 else 18} samples of 4, 8 steps>"
    torch.testing.assert_close(plan.recordings[0].gram, fresh.recordings[0].gram, atol=1e-3, rtol=1e-3)
    stored = safetensors.torch.load_file(Path(__file__).with_name(f"plan-{version}") / "plan.safetensors")
    for name, array in stored.items():
        recording = plan.recordings[int(name[0])]
        assert (vars(recording) | vars(recording.course))[name[2:]].ravel().tolist() == array.flatten().tolist()
    if version > 1:
        assert (
            0 < (write_plan.run_noisy(plan=plan) - write_plan.run_noisy()).norm() < 0.1 * write_plan.run_noisy().norm()
        )
    assert (write_plan.run(plan=plan) - stock).norm() < 0.5 * (write_plan.run(steps=4) - stock).norm()


def test_a_plan_of_format_1_comes_as_close_as_it_did_in_its_release():
    plan = fg.load_plan(Path(__file__).with_name("plan-1"))
    assert float((write_plan.run(plan=plan) - write_plan.run()).norm()) == pytest.approx(0.3484, rel=0.005)
