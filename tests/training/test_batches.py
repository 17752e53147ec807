import threading

import pytest
import torch
from torch.utils.data import TensorDataset

from fastguide.training import batches

CPU = torch.device("cpu")


def numbers(count):
    return TensorDataset(torch.arange(float(count)), torch.zeros(count))


def drawn(loaded):
    return torch.cat([latents for latents, _ in loaded]).long()


@pytest.mark.parametrize(("count", "limit"), [(8192, 2048), (8189, 2048), (4096, 256), (1021, 256)])
def test_a_subset_holds_each_class_of_interleaved_or_sorted_data(count, limit):
    chosen = drawn(batches.subset(numbers(count), 100, CPU, limit))
    assert len(chosen.unique()) == limit
    for labels in (chosen % 4, chosen * 4 // count):
        assert (labels.bincount(minlength=4) - limit / 4).abs().max() < 4 * (limit * 3 / 16) ** 0.5


def test_the_processes_draw_each_item_once_before_any_twice(monkeypatch):
    monkeypatch.setattr("fastguide.runtime.processes.count", lambda: 2)
    shares = []
    for rank in range(2):
        monkeypatch.setattr("fastguide.runtime.processes.rank", lambda rank=rank: rank)
        shares.append(drawn(batches.random_batches(numbers(60), 5, 0, range(12), CPU)).view(2, 30))
    first, second = torch.cat(shares, 1)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(60))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("ahead", [True, False])
def test_only_a_data_set_that_asks_is_read_ahead_by_another_thread(ahead):
    readers, second_was_read = set(), threading.Event()

    class Watched(TensorDataset):
        load_ahead = ahead

        def __getitem__(self, index):
            readers.add(threading.current_thread())
            if index == 1:
                second_was_read.set()
            return super().__getitem__(index)

    loaded = batches.load(Watched(*numbers(3).tensors), [[0], [1], [2]], CPU)
    next(loaded)
    assert second_was_read.wait(30 * ahead) == ahead
    assert drawn(loaded).tolist() == [1, 2]
    assert (readers == {threading.current_thread()}) != ahead
