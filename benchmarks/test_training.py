"""Whole runs of `fg.train` beside plain loops, and the update of algorithm 1 alone at the paper's size."""

import itertools
import time

import numpy as np
import pytest
import torch
from torch._inductor.utils import fresh_cache
from torch.utils.data import TensorDataset

import fastguide as fg
from benchmarks import plain_training
from benchmarks.measure import DEVICE, synchronize
from fastguide.demo.models import MlpFlow, plain_classifier
from fastguide.sampling.flow import Flow
from fastguide.training.graphs import WARMUP_CALLS
from fastguide.training.loop import make_objective, make_task
from fastguide.training.settings import OBJECTIVES, make_settings
from fastguide.training.trainer import Trainer

# Whether each is compiled, and replayed as a CUDA graph. "fastguide" is what `compile=True` gives.
CANDIDATES = {"eager": (False, False), "fastguide": (True, DEVICE == "cuda")}
if DEVICE == "cuda":
    CANDIDATES["cuda_graph=False"] = (True, False)


@pytest.mark.thorough
@pytest.mark.parametrize("candidate", ["fastguide", "plain loop", "plain loop, fused Adam"])
@pytest.mark.parametrize("channels", [1, 10])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_train(objective, channels, candidate, measure):
    """The same number of steps, of the same size. The two draw different random numbers, so only time is compared."""
    torch.manual_seed(0)
    shape, labels = (channels, 14, 14), torch.eye(10, device=DEVICE).repeat(64, 1)
    flow, judge = (make(shape, 10).to(DEVICE).eval().requires_grad_(False) for make in (MlpFlow, plain_classifier))
    data = TensorDataset(torch.randn(len(labels), *shape, device=DEVICE), labels)
    models = {"reward": judge.log_probability, "features": judge.features, "objective": objective}
    # Calibration is cut with the run, to keep its share.
    changes = {"steps": 16, "probe_size": 10} if objective == "rollout" else {"steps": 20}
    changes |= {"head_start": 0.0} if objective == "gan" else {}
    settings = make_settings(objective, **changes)

    def call():
        if candidate == "fastguide":
            return fg.train(flow, data, negative=0 * labels[0], progress=False, **models, **changes)
        return plain_training.train(flow, data, settings=settings, fused="fused" in candidate, **models)

    measure(call, work=f"train, {objective}", case=f"{channels}x14x14", candidate=candidate, rounds=3)


def updates(compile, cuda_graph):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(256, 16, 64, 64), torch.randn(256, 768))
    flow = Flow(lambda x, s, cond: cond[:, :16, None, None] - x, torch.zeros(768))
    task = make_task(flow, data, torch.device(DEVICE), reward=None, features=None, compile=compile, backend="auto")
    trainer = Trainer(make_objective("gan", task, make_settings("gan", "paper"), 0), 0, cuda_graph)
    batch = trainer.objective.draw(0, *(v.to(DEVICE) for v in data.tensors), np.random.default_rng(0))
    batch = batch._replace(omega=batch.omega.detach())  # so that each update runs the guidance network
    return (trainer.update(batch, trainer.objective.phase(step)) for step in itertools.count())


@pytest.mark.parametrize("candidate", CANDIDATES)
def test_update(candidate, measure):
    compile, cuda_graph = CANDIDATES[candidate]
    torch.compiler.reset()
    with fresh_cache(delete=False):
        run, start = updates(compile, cuda_graph), time.perf_counter()
        first = next(run)  # it has every term, so it compiles all that there is
        synchronize()
        facts = {"first_call_seconds": time.perf_counter() - start}
    if compile:
        tolerance = 1e-2 if DEVICE == "cuda" else 1e-4  # TF32 convolutions
        torch.testing.assert_close(first, next(updates(False, False)), atol=tolerance, rtol=tolerance)
    for _ in range(4 * (WARMUP_CALLS + 1) if cuda_graph else 0):
        next(run)
    # Four calls hold one R1 penalty, as the paper's interval does.
    facts |= {"calls": 4, "rounds": 9 if DEVICE == "cuda" else 2}
    measure(lambda: next(run), work="training update", case="128x16x64x64", candidate=candidate, **facts)
