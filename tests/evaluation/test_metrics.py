"""CLIP and DINOv2 on their real weights. The others on their real architectures, with random weights."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from torch import nn

from fastguide.evaluation.catalogue import MetricWeights
from fastguide.evaluation.metrics import load_metrics
from fastguide.runtime.fingerprints import fingerprint

open_clip, transformers = pytest.importorskip("open_clip"), pytest.importorskip("transformers")
from fastguide.pretrained.clip import Clip  # noqa: E402
from tests import tiny  # noqa: E402

CPU = torch.device("cpu")
IMAGES, CAPTIONS = [tiny.picture(0, (60, 40)), tiny.picture(1, (48, 48))], ["a red cat", "a blue dog on the moon"]


def measure(name, images=IMAGES, **weights):
    weights = dataclasses.asdict(MetricWeights(**{key: str(value) for key, value in weights.items()}))
    metric = load_metrics([name], weights, CPU)[name]
    assert any(isinstance(model, nn.Module) for model in metric.models)
    assert not any(" at 0x" in repr(model) for model in metric.models)  # an address would change eval's keys each run
    return metric.measure(images, CAPTIONS)


@pytest.fixture
def small_clip(tmp_path):
    """open_clip's own CLIP class, at a size that costs nothing, saved the way that HPSv2 is."""
    vision, text = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8}, {"width": 32, "heads": 2, "layers": 2}
    (tmp_path / "Small.json").write_text(json.dumps({"embed_dim": 768, "vision_cfg": vision, "text_cfg": text}))
    open_clip.add_model_config(tmp_path / "Small.json")
    model, _, preprocess = open_clip.create_model_and_transforms("Small")
    torch.save({"state_dict": model.state_dict()}, tmp_path / "HPS_v2_compressed.pt")
    return model.eval().requires_grad_(False), preprocess


def test_real_clip_tells_colours_apart_and_its_reward_path_agrees():
    from PIL import Image

    clip, images = Clip("ViT-B-32:openai", CPU), [Image.new("RGB", (64, 64), "red"), Image.new("RGB", (64, 64), "blue")]
    cosines = clip.embed_images(images) @ clip.embed_captions(["a red square", "a blue square"]).T
    assert cosines.argmax(1).tolist() == [0, 1]
    pixels = torch.tensor(np.asarray(IMAGES[1])).permute(2, 0, 1)[None] / 255
    assert float(clip.embed_pixels(pixels) @ clip.embed_images(IMAGES[1:]).T) > 0.999


def test_real_dinov2_is_the_class_token_of_the_stock_pipeline():
    stock = transformers.pipeline("image-feature-extraction", "facebook/dinov2-small", device="cpu")
    torch.testing.assert_close(
        measure("dinov2"), torch.tensor([stock(image)[0][0] for image in IMAGES]), atol=1e-3, rtol=0
    )


def test_hpsv2_pads_where_clip_crops(small_clip, tmp_path):
    from PIL import Image

    (model, preprocess), canvas = small_clip, Image.new("RGB", (32, 32))
    canvas.paste(IMAGES[0].resize((32, 21), Image.Resampling.BICUBIC), (0, 5))
    images = model.encode_image(torch.stack([preprocess(canvas), preprocess(IMAGES[1])]), True)
    expected = (images * model.encode_text(open_clip.tokenize(CAPTIONS), True)).sum(1)
    torch.testing.assert_close(measure("hpsv2", hpsv2=f"Small:{tmp_path}"), expected)


def test_a_metric_is_known_by_its_weights_and_not_by_their_path(small_clip, tmp_path):
    def key():
        metric = load_metrics(["hpsv2"], {"hpsv2": f"Small:{tmp_path}"}, CPU)["hpsv2"]
        return fingerprint(*metric.models)

    before, model = key(), small_clip[0]
    assert key() == before
    model.visual.proj[0, 0] += 1
    torch.save({"state_dict": model.state_dict()}, tmp_path / "HPS_v2_compressed.pt")
    assert key() != before


def test_aesthetic_is_laions_head_on_a_unit_embedding(small_clip, tmp_path):
    (model, preprocess), drop = small_clip, nn.Dropout(0.2)
    layers = nn.Sequential(
        nn.Linear(768, 1024),
        drop,
        nn.Linear(1024, 128),
        drop,
        nn.Linear(128, 64),
        drop,
        nn.Linear(64, 16),
        nn.Linear(16, 1),
    )
    torch.save(layers.state_dict(prefix="layers."), tmp_path / "sac+logos+ava1-l14-linearMSE.pth")
    expected = layers.eval()(model.encode_image(torch.stack([preprocess(image) for image in IMAGES]), True))[:, 0]
    actual = measure("aesthetic", aesthetic=tmp_path, aesthetic_clip=f"Small:{tmp_path / 'HPS_v2_compressed.pt'}")
    torch.testing.assert_close(actual, expected)


def test_pickscore_is_the_logit_without_its_scale(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes | {"eos_token_id": 2}, vision_config=sizes, projection_dim=8)
    model, processor = (
        transformers.CLIPModel(config).eval(),
        transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tiny.tokenizer()),
    )
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    logits = model(**processor(text=CAPTIONS, images=IMAGES, padding=True, return_tensors="pt")).logits_per_image
    torch.testing.assert_close(measure("pickscore", pickscore=tmp_path), logits.diag() / model.logit_scale.exp())
    with pytest.raises(FileNotFoundError, match="cannot load the weights"):
        measure("dinov2", dinov2=tmp_path)


def test_fid_takes_torch_fidelitys_features(tmp_path, monkeypatch):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3 as Inception

    with monkeypatch.context() as patch:  # built without its weights
        patch.setattr(Inception, "load_state_dict", lambda *_: None)
        torch.save({}, tmp_path / "random.pth")
        stock = Inception("inception-v3-compat", ["2048"], str(tmp_path / "random.pth")).eval()
    for module in stock.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    torch.save(stock.state_dict(), tmp_path / "random.pth")
    expected = torch.cat([stock(torch.tensor(np.asarray(image)).permute(2, 0, 1)[None])[0] for image in IMAGES])
    assert (expected[0] - expected[1]).abs().max() > 0.01
    torch.testing.assert_close(measure("fid", fid=tmp_path / "random.pth"), expected)


def test_a_pickle_that_runs_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": Payload()}, path := tmp_path / "weights.pth")
    for name, source in {"aesthetic": path, "fid": path, "clip": f"ViT-S-32-alt:{path}"}.items():
        with pytest.raises(FileNotFoundError, match="cannot load the weights"):
            measure(name, **{name: source})
    assert not (tmp_path / "ran").exists()
