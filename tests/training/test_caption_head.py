import pytest
import torch

from fastguide.training.caption_head import CaptionHead


def pairs(count, kinds=None):
    """Pictures that show 4 noisy traits of their caption's embedding. Without `kinds`, all captions differ."""
    fixed = torch.Generator().manual_seed(0)
    drawing, embeddings = torch.randn(4, 24, generator=fixed), torch.randn(count, 12)
    if kinds:
        embeddings = torch.randn(kinds, 12, generator=fixed)[torch.randint(kinds, (count,))]
    return embeddings[:, :4] @ drawing + torch.randn(count, 24), embeddings + 5


@pytest.mark.parametrize("kinds", [None, 6])
def test_the_reward_finds_a_wrong_caption_and_saturates_for_half_of_the_right_ones(kinds):
    head, (features, embeddings) = CaptionHead.fit(*pairs(500, kinds)), pairs(400, kinds)
    right, wrong = head(features, embeddings), head(features, embeddings.roll(1, 0))
    differs = (embeddings != embeddings.roll(1, 0)).any(1)
    assert (right > wrong)[differs].float().mean() > 0.9
    assert right.max() == 0
    assert 0.3 < (right == 0).float().mean() < 0.7


def test_exaggerating_the_features_earns_nothing():
    real, embeddings = pairs(300)
    head = CaptionHead.fit(real, embeddings)
    exaggerated = real.mean(0) + 5 * (real - real.mean(0))
    torch.testing.assert_close(head(exaggerated, embeddings), head(real, embeddings), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("count", "kinds"), [(50, 1), (2, None)])
def test_too_little_to_learn_from_gives_finite_gradients(count, kinds):
    features, embeddings = pairs(count, kinds)
    rewards = CaptionHead.fit(features, embeddings)(features.requires_grad_(), embeddings)
    (gradient,) = torch.autograd.grad(rewards.sum(), features)
    assert gradient.isfinite().all()
    assert kinds != 1 or not gradient.any()
