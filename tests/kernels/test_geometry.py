import threading

import pytest
import torch

from fastguide_kernels.gpu import geometry, workspace
from fastguide_kernels.strides import coalesce


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dense_latents_are_walked_as_one_run(layout):
    x = torch.empty(2, 4, 5, 6, memory_format=layout)
    assert coalesce(x.shape, (x.stride(), x.stride())) == ([120], [(1,), (1,)])


def test_a_crop_keeps_only_the_dimension_that_it_breaks():
    x = torch.empty(2, 4, 5, 6)[..., :3]
    assert coalesce(x.shape, (x.stride(), x.contiguous().stride())) == ([3, 20], [(1, 6), (1, 3)])


@pytest.mark.parametrize("batch", [1, 9, 128])
def test_any_batch_of_long_samples_fills_an_h100_once(batch):
    assert 0.9 * 4 * 132 <= batch * geometry.chunk_count(batch, 5_000_000, 4, 132) <= 4 * 132


def test_streams_and_threads_share_no_workspace():
    pool, cpu = workspace.Pool(), torch.device("cpu")
    spaces = [pool.get(cpu, 0, 2, 8), pool.get(cpu, 1, 2, 8)]
    thread = threading.Thread(target=lambda: spaces.append(pool.get(cpu, 0, 2, 8)))
    thread.start()
    thread.join()
    assert len({space.counters.data_ptr() for space in spaces}) == 3
    assert pool.get(cpu, 0, 1, 4) is spaces[0]
    assert len(pool.get(cpu, 0, 5, 4).counters) == 5
