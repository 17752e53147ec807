import itertools

import pytest
import torch

import fastguide as fg
from fastguide.sampling.euler import time_grid
from tests.reference import random_dial
from tests.training.rig import PROBLEM, gradient, make

NOISE, COND = torch.randn(64, 2, 8, 8, generator=torch.Generator().manual_seed(0)), PROBLEM.classes.repeat(16, 1)
SHORT = {"objective": "rollout", "batch_size": 16, "sampling_steps": 6, "probe_size": 32, "reference_size": 128}


def sample(omega, velocity=PROBLEM.velocity, **options):
    return fg.sample(velocity, NOISE, COND, negative=PROBLEM.negative, omega=omega, **options)


def test_alignment_rises_along_the_dial_and_survives_saving(tmp_path):
    PROBLEM.train(reward=PROBLEM.reward, steps=150, out=tmp_path, **SHORT)
    schedule = fg.load_schedule(tmp_path)
    rewards = [float(PROBLEM.reward(sample(schedule.at_strength(k / 5)), COND).mean()) for k in range(6)]
    assert rewards == sorted(rewards)
    assert rewards[0] < 1.25 * float(PROBLEM.reward(*PROBLEM.dataset.tensors).mean())
    assert rewards[-1] > 0.9 * float(PROBLEM.reward(sample(6.5), COND).mean())
    schedule.at_strength(0.9).save(tmp_path / "strong")
    assert (schedule.strength, fg.load_schedule(tmp_path / "strong").strength) == (0.5, 0.9)
    with pytest.raises(ValueError, match="strength must lie in"):
        schedule.at_strength(1.5)


def test_the_units_of_the_reward_and_the_features_do_not_matter():
    def weights(scale):
        models = {"reward": lambda x, c: scale * PROBLEM.reward(x, c) + 3, "features": lambda x: x.flatten(1) / scale}
        return sample(PROBLEM.train(steps=10, **models, **SHORT), return_omega=True)[1]

    torch.testing.assert_close(weights(100.0), weights(1.0), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("steps", "shift"), [(8, 1.0), (32, 1.0), (128, 1.0), (28, 3.0)])
def test_skipped_passes_are_exactly_the_zero_weights(steps, shift):
    schedule, rows = random_dial(4, shift=shift).cpu(), []

    def counted(x, s, cond):
        rows.append(len(x) - len(NOISE))
        return PROBLEM.velocity(x, s, cond)

    samples, weights = sample(schedule, counted, steps=steps, shift=shift, return_omega=True)
    assert rows == weights.count_nonzero(1).tolist()
    assert 0.45 * steps <= sum(rows) / len(NOISE) <= 0.45 * steps + 2
    x, bound = NOISE, schedule.bind(COND)
    for s, t in itertools.pairwise(time_grid(steps, shift)):  # every pass, and the step's own window
        velocities = (PROBLEM.velocity(x, torch.full((64,), s), cond) for cond in (COND, 0 * COND))
        x = fg.guided_euler_step(x, *velocities, omega=bound, s=s, t=t)
    torch.testing.assert_close(samples, x, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("step", "reward_batch_size", "least_eta"), [(1, 3, 0), (1, 8, 0), (0, 3, 0), (0, 3, 0.5)])
def test_the_gradient_is_exact_when_the_velocity_ignores_the_state(step, reward_batch_size, least_eta, monkeypatch):
    """Later steps then do not respond to earlier ones, which is the one thing that the method leaves out."""
    sizes = {"sampling_steps": 9, "probe_size": 8, "reference_size": 32, "reward_batch_size": reward_batch_size}
    rollout = make("rollout", least_eta=least_eta, **sizes)
    object.__setattr__(rollout.task.flow, "velocity", lambda x, s, cond: PROBLEM.mean(cond) * (1 + s.view(-1, 1, 1, 1)))
    monkeypatch.setattr("fastguide.training.rollout.noise_like", lambda *_: NOISE[:8])
    monkeypatch.setattr("fastguide.training.rollout.jittered_times", lambda *_: time_grid(9))
    batch = rollout.draw(step, NOISE[:8], COND[:8], None)
    ours = gradient(rollout, rollout.loss(batch)[0])

    x, eta, k = NOISE[:8], batch.eta, batch.strength
    assert step or (k, eta) == (0, pytest.approx(least_eta, abs=1e-6))
    for s, t in itertools.pairwise(time_grid(9)):
        v = PROBLEM.mean(COND[:8]) * (1 + s)
        x = fg.guided_euler_step(x, v, 0 * v, omega=rollout.schedule.at_strength(float(k)).bind(COND[:8]), s=s, t=t)
    pairs = torch.cat([x.flatten(1), rollout.prompt_scale * COND[:8]], dim=1)
    distance = 2 * torch.cdist(pairs, rollout.real.points + rollout.real.centre).mean() - torch.pdist(pairs).mean()
    loss = distance / rollout.scales[0] - eta * PROBLEM.reward(x, COND[:8]).mean() / rollout.scales[1]
    assert torch.cosine_similarity(ours, torch.autograd.grad(loss, rollout.schedule.weights)[0], dim=0) > 0.9999


def test_the_windows_place_learns_more_slowly_than_the_weight():
    """Both start at zero, and Adam's first step is as long as the rate."""
    views = PROBLEM.train(steps=1, warmup_steps=0, lr=1e-3, head_boost=10, **SHORT).views()
    assert float(views["head.weight"].abs().max()) == pytest.approx(1e-2, rel=1e-3)
    assert float(views["gate"].abs().max()) == pytest.approx(1.5e-3, rel=1e-3)
