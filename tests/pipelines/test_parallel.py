"""Guidance and plans under diffusers' context parallelism, where both processes must make the same calls."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch

import fastguide as fg

d = pytest.importorskip("diffusers")
from tests.pipelines import zoo  # noqa: E402
from tests.pipelines.test_plans import call  # noqa: E402


def results(case):
    found = []
    for options in ({"omega": fg.Interval(3.0, 0.1, 0.5)}, {"omega": 3.0, "speed": 2}):
        with fg.guide(case.pipe, **options) as report:
            found += [(call(case, seed), report.rows) for seed in (0, 1)]
    return found


def rank_of_two(rank, folder):
    store = f"file://{folder / 'store'}"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    case, tokens = zoo.case("Flux"), set()
    with mock.patch("torch.accelerator.device_count", return_value=1):
        case.pipe.transformer.enable_parallelism(config=d.ContextParallelConfig(ulysses_degree=2))
    case.pipe.transformer.proj_out.register_forward_pre_hook(lambda _, inputs: tokens.add(inputs[0].shape[1]))
    torch.save((results(case), tokens), folder / f"{rank}.pt")
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads abort an ordinary exit while diffusers still holds the group


def test_two_processes_give_what_one_does(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("diffusers would look for a GPU for each process")
    torch.multiprocessing.spawn(rank_of_two, (tmp_path,), nprocs=2)
    expected = results(zoo.case("Flux"))
    assert expected[-1][1] == 24
    for rank in range(2):
        found, tokens = torch.load(tmp_path / f"{rank}.pt")
        assert tokens == {expected[0][0].shape[1] // 2}
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
