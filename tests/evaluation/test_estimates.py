import numpy as np
import pytest
import torch
from scipy import linalg, stats

from fastguide.evaluation.estimates import Sums, frechet_estimate, mean_estimate


def sums_of(values):
    sums = Sums()
    for part in values.split(7):
        sums.add(part)
    return sums


def test_a_paired_interval_is_that_of_students_paired_test():
    a = torch.randn(60, dtype=torch.float64)
    b = a + 0.01 * torch.randn(60)
    difference = mean_estimate(sums_of(a)).minus(mean_estimate(sums_of(b)))
    interval = (difference.value - difference.margin(), difference.value + difference.margin())
    assert interval == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))


def test_frechet_distance_against_scipy():
    ours, real = torch.randn(300, 6) @ torch.randn(6, 6) + 1, torch.randn(200, 6)
    a, b = np.cov(ours.double().numpy().T), np.cov(real.double().numpy().T)
    expected = float((ours.mean(0) - real.mean(0)).square().sum()) + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    assert frechet_estimate(sums_of(ours), sums_of(real)).value == pytest.approx(expected, rel=1e-5)


def test_frechet_intervals_cover_the_true_distance():
    runs = [frechet_estimate(sums_of(torch.randn(210, 2) + 1), sums_of(torch.randn(210, 2))) for _ in range(100)]
    assert 88 <= sum(abs(run.value - 2) < run.margin() for run in runs) < 100


def test_the_sums_do_not_grow_with_the_samples():
    assert [part.shape for part in sums_of(torch.randn(30, 4)).parts] == [
        part.shape for part in sums_of(torch.randn(3000, 4)).parts
    ]
