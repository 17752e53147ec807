"""Each of the paper's ablations changes what it should."""

import numpy as np
import pytest
import torch
from scipy import stats

import fastguide as fg
from fastguide.schedules import ConvSchedule
from fastguide.training.distances import Cloud, energy_score, energy_score_and_gradient
from fastguide.training.held_out import mean_reward
from fastguide.training.settings import make_settings
from fastguide.training.times import draw_times
from tests.training.rig import PROBLEM, draw, make


@pytest.mark.parametrize("sees_state", [True, False])
def test_table_3_hides_the_state(sees_state):
    gan = make("gan", sees_state=sees_state)
    batch = draw(gan)
    moved = batch.stats + torch.tensor([1.0, 1.0, 0.5, 0, 0])
    assert torch.equal(gan.weight(batch.x_s, moved, batch.embedding), batch.omega) != sees_state


@pytest.mark.parametrize("delta", [0.01, 0.3])
@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"times": "paper"}, stats.uniform.cdf),
        ({"times": "uniform"}, lambda u: u**2),  # Eq. 26
        ({"times": "beta", "time_alpha": 1, "time_beta": 2}, lambda u: stats.beta.cdf(u**2, 1, 2)),
        ({"times": "beta", "time_alpha": 2, "time_beta": 1}, lambda u: stats.beta.cdf(u**2, 2, 1)),
    ],
)
def test_tables_4_and_15_draw_the_stated_densities(options, place, delta):
    s, t = draw_times(20_000, make_settings("gan", "paper", min_step=delta, **options), np.random.default_rng(0))
    assert stats.kstest((t - 0.01 - delta) / (0.98 - delta), place).statistic < 0.015
    assert stats.kstest((s - 0.01) / (t - delta - 0.01), "uniform").statistic < 0.015
    assert (t - s).min() >= delta - 1e-12


def test_default_steps_are_capped():
    s, t = draw_times(5000, make_settings("gan"), np.random.default_rng(0))
    assert 0.34 < (t - s).max() <= 0.35


def test_tables_9_and_14_scale_the_reward_or_never_call_it():
    def gradient(eta, reward=PROBLEM.reward):
        gan = make("gan", reward=reward, reward_weight=eta)
        batch = draw(gan)
        return gan.leaves.gradients(gan.generator_loss(batch, batch.omega))[0]

    without = gradient(0.0, lambda *_: pytest.fail("the reward was called"))
    assert (gradient(0.25) - without).norm() > 0.1 * without.norm()
    torch.testing.assert_close(gradient(2.5) - without, 10 * (gradient(0.25) - without), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("steps", [3, 5])
def test_table_10_sets_the_steps_of_held_out_sampling(steps):
    gan, times = make("gan", sampling_steps=steps, batch_size=4096), []
    object.__setattr__(gan.task.flow, "velocity", lambda x, s, cond: times.append(float(s[0])) or x)
    mean_reward(gan.task, gan.settings, 1.0)
    assert times == pytest.approx([i / steps for i in range(steps)])


def test_table_11_reads_the_latents_themselves(tmp_path):
    schedule = PROBLEM.train(
        objective="gan", generator="conv", steps=4, batch_size=8, lr=1e-3, warmup_steps=0, out=tmp_path
    )
    loaded = fg.load_schedule(tmp_path)
    assert isinstance(loaded, ConvSchedule)
    x, v = torch.randn(2, 4, 2, 8, 8)
    geometry = fg.geometric_stats(x, v, 0 * v, s=0.2, t=0.3)
    omega = schedule.weight(x, geometry, PROBLEM.classes)
    assert not torch.allclose(schedule.weight(x.flip(2), geometry, PROBLEM.classes), omega)
    stepped = fg.guided_euler_step(x, -v, 0 * v, omega=loaded.bind(PROBLEM.classes), sigma=0.8, sigma_next=0.7)
    torch.testing.assert_close(stepped, fg.guided_euler_step(x, v, 0 * v, omega=omega, s=0.2, t=0.3))


@pytest.mark.parametrize("shared_pairs", [False, True])
@pytest.mark.parametrize("shared_noise", [False, True])
def test_tables_12_and_13_share_the_noise_and_the_pairs(shared_noise, shared_pairs):
    gan, latents, cond = make("gan", shared_noise=shared_noise, shared_pairs=shared_pairs), *PROBLEM.dataset[1:17]
    cond = cond * torch.arange(16)[:, None]
    batch = gan.draw(0, latents, cond, np.random.default_rng(0))
    s, t = batch.s.view(-1, 1, 1, 1), batch.t.view(-1, 1, 1, 1)
    epsilon, z = (
        (batch.real - t * latents[:8]) / (1 - t),
        (batch.x_s - s * latents[0 if shared_pairs else 8 :][:8]) / (1 - s),
    )
    assert torch.allclose(epsilon, z, atol=1e-3) == shared_noise
    assert torch.equal(batch.real_embedding, cond[:8])
    assert torch.equal(batch.embedding, cond[:8] if shared_pairs else cond[8:])


@pytest.mark.parametrize(("objective", "one_image"), [("mmd-sc", True), ("mmd-mc", False)])
def test_the_particles_of_a_cloud_share_their_times(objective, one_image):
    batch = draw(make(objective, batch_size=32, particles=8))
    assert batch.t.unique_consecutive(return_counts=True)[1].tolist() == [8] * 4
    clouds = batch.embedding.unflatten(0, (4, 8))
    assert bool((clouds == clouds[:, :1]).all()) == one_image


def energy_by_definition(ours, real, exponent):
    own = torch.stack([torch.pdist(cloud).pow(exponent).mean() for cloud in ours])
    return 2 * torch.cdist(ours, real).pow(exponent).mean((1, 2)) - own


@pytest.mark.parametrize("objective", ["mmd-sc", "mmd-mc"])
def test_an_mmd_update_has_the_loss_and_gradient_of_equation_9(objective):
    mmd = make(objective, batch_size=16, particles=4, reward_weight=2.0)
    batch = draw(mmd)
    omega = mmd.schedule.weight(batch.x_s, batch.stats, batch.embedding).view(-1, 1, 1, 1)
    velocity = batch.v_cond + omega * (batch.v_cond - batch.v_uncond)
    fake, x1 = (batch.x_s + (end - batch.s).view(-1, 1, 1, 1) * velocity for end in (batch.t, 1))
    distance = energy_by_definition(fake.view(4, 4, -1), batch.real.view(4, 4, -1), 1.75)
    loss = distance.mean() - 2.0 * PROBLEM.reward(x1, batch.embedding).mean()
    (expected,) = torch.autograd.grad(loss, mmd.schedule.weights)
    torch.testing.assert_close(mmd.update(batch, None)["loss"], loss, atol=1e-4, rtol=1e-5)
    assert (mmd.schedule.weights.grad - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("exponent", [1.0, 1.75, 2.0])
def test_the_energy_score_against_its_definition(exponent):
    ours, real = torch.randn(3, 5, 7) + 100, torch.randn(3, 6, 7) + 100
    exact = ours.double().requires_grad_()
    expected = energy_by_definition(exact, real.double(), exponent)
    score, gradient = energy_score_and_gradient(ours, Cloud.of(real), exponent)
    torch.testing.assert_close(score, expected.float())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), exact)[0].float())
    same = torch.ones(4, 7)
    assert not energy_score_and_gradient(same, Cloud.of(same), exponent)[1].any()
    torch.testing.assert_close(energy_score(ours, Cloud.of(real)), energy_by_definition(ours, real, 1.0))


def test_the_best_held_out_checkpoint_is_returned():
    seen = []

    def peaked(x1, cond):  # best at a weight that training passes on its way
        return PROBLEM.reward(x1, cond) if x1.requires_grad else x1.new_full((len(x1),), -abs(len(seen) - 3.0))

    options = {
        "objective": "gan",
        "steps": 8,
        "batch_size": 8,
        "checkpoint_every": 2,
        "sampling_steps": 2,
        "reward": peaked,
    }
    held_out = torch.utils.data.Subset(PROBLEM.dataset, range(8))
    best = PROBLEM.train(
        held_out=held_out, on_step=lambda _, schedule: seen.append(schedule.weights.clone()), **options
    )
    assert torch.equal(best.weights, seen[3])
    assert not torch.equal(best.weights, seen[-1])
