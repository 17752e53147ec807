import pytest
import torch

from tests.gaussians import Gaussians


def test_no_constant_weight_solves_the_problem():
    problem = Gaussians()
    assert min(problem.errors(float(omega)).max() for omega in torch.linspace(0, 4, 21)) > 0.5


@pytest.mark.parametrize(
    ("objective", "seed", "bound"),
    [("gan", 0, 0.15), ("gan", 1, 0.15), ("mmd-sc", 0, 0.1), ("mmd-mc", 0, 0.1), ("rollout", 0, 0.1)],
)
def test_default_settings_restore_every_class_mean(objective, seed, bound):
    problem = Gaussians(seed=seed, count=8192 if objective == "rollout" else 4096)
    assert problem.errors(problem.train(objective=objective, seed=seed)).max() < bound
