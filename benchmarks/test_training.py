"""The update of algorithm 1 at the paper's size, R1 included, without the backbone and the reward."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from benchmarks.measure import DEVICE
from fastguide.flow import Flow
from fastguide.training.graphs import WARMUP_CALLS
from fastguide.training.loop import make_objective, make_task
from fastguide.training.settings import make_settings
from fastguide.training.trainer import Trainer

CANDIDATES = {"eager": (False, False), "fastguide": (True, False)}
if DEVICE == "cuda":
    CANDIDATES["fastguide, CUDA graph"] = (True, True)


def updates(compile, cuda_graph):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(256, 16, 64, 64), torch.randn(256, 768))
    flow = Flow(lambda x, s, cond: cond[:, :16, None, None] - x, torch.zeros(768))
    task = make_task(flow, data, torch.device(DEVICE), reward=None, features=None, compile=compile, backend="auto")
    trainer = Trainer(make_objective("gan", task, make_settings("gan", "paper"), 0), 0, cuda_graph)
    batch = trainer.objective.draw(0, *(v.to(DEVICE) for v in data.tensors), np.random.default_rng(0))
    return (trainer.update(batch, trainer.objective.phase(step)) for step in itertools.count())


@pytest.mark.parametrize("candidate", CANDIDATES)
def test_update(candidate, measure):
    compile, cuda_graph = CANDIDATES[candidate]
    run = updates(compile, cuda_graph)
    torch.testing.assert_close(next(run), next(updates(False, False)), atol=1e-2, rtol=1e-2)  # TF32 convolutions
    for _ in range(4 * (WARMUP_CALLS + 1) if cuda_graph else 0):
        next(run)
    # Four calls hold one R1 penalty, as the paper's interval does.
    rounds = 9 if DEVICE == "cuda" else 2
    measure(lambda: next(run), work="training update", case="128x16x64x64", candidate=candidate, calls=4, rounds=rounds)
