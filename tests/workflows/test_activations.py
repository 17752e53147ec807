import pytest
import torch

accelerate = pytest.importorskip("accelerate")
from fastguide.sampling.flow import take  # noqa: E402
from fastguide.workflows.activations import activations  # noqa: E402
from fastguide.workflows.backbone import Backbone  # noqa: E402
from tests import tiny  # noqa: E402


def features_and_latents(pipe):
    backbone = Backbone(pipe, torch.device("cpu"), tiny.SIZE, tiny.LENGTH)
    negative = take(backbone.encode_prompts(["blurry"], negative=True), 0)
    return lambda x: activations(backbone, negative, x), backbone.encode_images(torch.rand(3, 3, tiny.SIZE, tiny.SIZE))


def gradient(features, x, weights):
    return torch.autograd.grad((features(x.requires_grad_()) * weights).sum(), x)[0]


@pytest.mark.parametrize("family", tiny.IMAGE_FAMILIES)
def test_they_are_a_samples_own_keep_places_apart_and_have_the_right_gradient(family):
    features, x = features_and_latents(pipe := tiny.pipeline(family))
    found = features(x)
    torch.testing.assert_close(features(x[1:2]), found[1:2], atol=1e-4, rtol=0)

    changed, half = x.clone(), x.shape[-1] // 2
    changed[..., :half, half:] += 1
    assert (features(changed) - found).view(3, -1, 4).norm(dim=1).argmax(1).tolist() == [1, 1, 1]  # the top right

    weights = torch.randn_like(found)
    slope = gradient(features, x.clone(), weights)
    step = 0.01 * slope / slope.norm()
    rise = ((features(x + step) - features(x - step)) * weights).sum() / 2
    torch.testing.assert_close(rise, (slope * step).sum(), rtol=0.02, atol=0)
    assert not any(layer._forward_hooks for layer in pipe.transformer.modules())


@pytest.mark.parametrize("how", ["offloaded", "compiled"])
def test_a_denoiser_as_users_prepare_it_gives_the_same_gradient(how):
    features, x = features_and_latents(pipe := tiny.pipeline("sd3"))
    expected = gradient(features, x, weights := torch.randn_like(features(x)))
    if how == "offloaded":
        accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    else:
        pipe.transformer.compile(backend=lambda *_: pytest.fail("a graph would leave the hook out"))
    torch.testing.assert_close(gradient(features, x, weights), expected)
