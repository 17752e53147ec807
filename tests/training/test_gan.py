"""The pieces of algorithm 1 against the paper's equations, written out with plain autograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastguide.schedules.convnet import ConvNet, SpectralConv, Stage
from fastguide.training.settings import make_settings
from tests.training.rig import PROBLEM, draw, gradient, make


def test_the_papers_discriminator_has_about_five_million_parameters():
    critic = ConvNet((16, 64, 64), 768)
    assert [stage.conv.out_channels for stage in critic.stages] == [64, 128, 256, 512, 1024]
    assert 4.5e6 < sum(p.numel() for p in critic.parameters()) < 5.5e6


@pytest.mark.parametrize(
    "shape", [(2, 8, 8), (1, 14, 14), (3, 7, 20), (16, 64), (10, 64), (4, 3, 8, 8), (5,), (1, 2, 2)]
)
def test_the_discriminator_fits_any_latent(shape):
    logits = ConvNet(shape, 6)(torch.randn(3, *shape), torch.rand(3), torch.rand(3), torch.randn(3, 6))
    assert logits.shape == (3,)
    assert logits.std() > 0


def test_spectral_norm_is_one():
    conv = SpectralConv(6, 5, 1)
    for _ in range(100):
        conv.power_iteration()
    matrix = conv.normalised().flatten(1).detach()
    assert float(torch.linalg.matrix_norm(matrix, 2)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(4, 2, 1), (2, 2, 0), (1, 1, 0)])
@pytest.mark.parametrize("sides", [(8, 8), (7, 11)])
def test_a_stages_one_filter_is_its_convolution_plus_its_pooled_residual(kernel, stride, padding, sides):
    stage, x = Stage(3, 6, kernel, groups=2).double(), torch.randn(2, 3, *sides, dtype=torch.float64)
    context = torch.randn(2, 128, dtype=torch.float64)
    h = F.conv2d(x, stage.conv.normalised(), stage.conv.bias, stride, padding)
    h = h + F.conv2d(F.avg_pool2d(x, stride), stage.skip.normalised(), stage.skip.bias)
    scale, shift = stage.modulation(context)[..., None, None].chunk(2, dim=1)
    expected = F.leaky_relu(F.group_norm(h, 2) * (1 + scale) + shift, 0.2)
    torch.testing.assert_close(stage(x, stage.filter(), context), expected)


def test_losses_and_gradients_are_equations_12_to_20():
    gan = make("gan", omega_penalty=0.3, reward_weight=2.0, reward_batch_size=3)
    batch = draw(gan)
    s, t, cond = batch.s, batch.t, batch.embedding
    omega = gan.schedule.weight(batch.x_s, batch.stats, cond)
    velocity = batch.v_cond + omega.view(-1, 1, 1, 1) * (batch.v_cond - batch.v_uncond)
    fake, x1 = (batch.x_s + (end - s).view(-1, 1, 1, 1) * velocity for end in (t, 1))

    actual = [*gan.critic_losses(batch, with_r1=True).values(), gan.generator_loss(batch, batch.omega)]
    real = batch.real.clone().requires_grad_()
    on_real, on_fake = gan.critic(real, s, t, batch.real_embedding), gan.critic(fake, s, t, cond)
    slope = torch.autograd.grad(on_real.sum(), real, create_graph=True)[0]
    expected = [
        -(on_real.sigmoid().log() + (1 - on_fake.sigmoid()).log()).mean(),
        0.1 / 2 * slope.flatten(1).norm(dim=1).square().mean(),
        (-on_fake + 0.3 * t**2 * omega**2 - 2.0 * PROBLEM.reward(x1, cond)).mean(),
    ]
    torch.testing.assert_close(actual, expected)
    first_conv = gan.critic.stages[0].conv.weight
    for pair in zip(actual[:2], expected[:2], strict=True):
        torch.testing.assert_close(*(torch.autograd.grad(v, first_conv, retain_graph=True) for v in pair))
    torch.testing.assert_close(gradient(gan, actual[2]), torch.autograd.grad(expected[2], gan.schedule.weights)[0])


def test_lazy_r1_is_added_and_scaled_by_its_interval():
    gan = make("gan", r1_every=5)
    assert [gan.phase(step)[0] for step in range(6)] == [True, False, False, False, False, True]
    losses = []
    gan.optimisers["critic"].descend = losses.append
    figures = gan.update(draw(gan), (True, False))
    torch.testing.assert_close(losses[0], figures["critic_loss"] + 5 * figures["r1_penalty"])


@pytest.mark.parametrize(("preset", "r1_every", "penalty"), [("paper", 4, 1e-5), ("paper-xs", 5, 0.1)])
def test_presets_are_table_16(preset, r1_every, penalty):
    s = make_settings("gan", preset)
    assert (s.batch_size, s.steps, s.sampling_steps, s.r1_weight, s.reward_weight) == (128, 60_000, 128, 0.1, 0.25)
    assert (s.r1_every, s.omega_penalty, s.min_step, s.time_margin) == (r1_every, penalty, 0.1, 0.01)
    optimisers = make("gan", preset=preset).optimisers
    assert [o.adam.defaults["betas"] for o in optimisers.values()] == [(0.9, 0.999), (0.5, 0.99)]
    rates = [[o.rate(step) for step in (2499, 4999, 59_999)] for o in optimisers.values()]
    np.testing.assert_allclose(rates, [[1e-5, 2e-5, 2e-5], [5e-6, 1e-5, 1e-5]])
