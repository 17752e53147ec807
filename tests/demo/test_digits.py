import pytest
import torch

import fastguide as fg
from fastguide.demo.digits import digits_testbed, run_demo, show_plan


@pytest.fixture(scope="module")
def testbed():
    return digits_testbed(flow_steps=150, classifier_steps=60)


def test_the_demo_writes_its_files_and_guidance_raises_accuracy(testbed, tmp_path):
    assessments = run_demo(testbed, tmp_path, samples=200, steps=5)
    assert assessments["constant 2"].accuracy > assessments["unguided"].accuracy
    assert (assessments["constant 2"].rows, assessments["unguided"].rows) == (1, 0.5)
    assert assessments["learned, strength 0"].rows <= 0.75
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("samples.png", "omega.png"))


def test_its_plan_is_closer_than_fewer_steps(testbed, tmp_path):
    closeness = show_plan(testbed, tmp_path)
    assert closeness["plan at speed 4"][1] == closeness["8 steps"][1] == 0.25
    assert closeness["plan at speed 4"][0] > closeness["8 steps"][0] + 6
    assert fg.load_plan(tmp_path).samples == 16


def test_training_and_sampling_through_the_kernels_match_the_reference(testbed):
    pytest.importorskip("triton")
    results = []
    for backend in ("triton", "torch"):
        schedule = testbed.learn(objective="gan", steps=4, batch_size=4, lr=1e-3, warmup_steps=0, backend=backend)
        options = {
            "negative": testbed.negative,
            "omega": schedule,
            "steps": 3,
            "return_omega": True,
            "backend": backend,
        }
        results.append(fg.sample(testbed.flow, testbed.noise(2), testbed.data.cond[:2], **options))
    assert (results[0][1] - 1).abs().min() > 0.01  # it has learned something to compare
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
