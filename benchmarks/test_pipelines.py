"""`fg.guide` beside the stock pipelines, and `fastguide score` beside a plain open_clip loop."""

import dataclasses

import pytest
import torch

import fastguide as fg
from benchmarks.measure import DEVICE

diffusers, open_clip = pytest.importorskip("diffusers"), pytest.importorskip("open_clip")
from fastguide.data.sources import in_batches  # noqa: E402
from fastguide.evaluation.catalogue import MetricWeights  # noqa: E402
from fastguide.evaluation.metrics import load_metrics  # noqa: E402
from fastguide.evaluation.scoring import score  # noqa: E402
from tests import tiny  # noqa: E402

STEPS = 8


@pytest.mark.parametrize("candidate", ["fastguide", "diffusers"])
@pytest.mark.parametrize("work", ["guide, constant", "guide, half the steps"])
@pytest.mark.parametrize("model", [*tiny.FAMILIES[:-1], "sd3, 9M"])
def test_guide(model, work, candidate, measure):
    """On the tiny models the time is nearly all overhead. On the last one it is nearly all the transformer."""
    family, options = model.split(",")[0], {"num_inference_steps": STEPS}
    pipe = tiny.pipeline(family)
    if model != family:
        sizes = {"num_layers": 4, "attention_head_dim": 64, "num_attention_heads": 4, "caption_projection_dim": 256}
        pipe.transformer = type(pipe.transformer).from_config(dict(pipe.transformer.config) | sizes).eval()
        options |= {"height": 128, "width": 128}
    pipe.to(DEVICE)
    with fg.guide(pipe, omega=3.0, record=True) as report:
        result = tiny.call(pipe, **options)
    omega = fg.Interval(3.0, report.times[2], report.times[5]) if "half" in work else 3.0

    def stock():
        return tiny.call(pipe, **options, **tiny.stock_scale(family, 3.0))

    def ours():
        with fg.guide(pipe, omega=omega):
            return tiny.call(pipe, **options)

    torch.testing.assert_close(result, stock(), atol=1e-3, rtol=1e-3)
    measure(
        ours if candidate == "fastguide" else stock,
        work=work,
        case=model,
        candidate=candidate,
        rounds=9,
    )


@pytest.mark.thorough
@pytest.mark.parametrize("candidate", ["fastguide", "open_clip"])
@pytest.mark.parametrize("count", [16, 160])
def test_score(count, candidate, measure, tmp_path, monkeypatch):
    from PIL import Image

    for i in range(count):  # photo-sized, with a caption of its own each
        tiny.picture(i, (640, 480)).save(tmp_path / f"{i}.jpg")
        (tmp_path / f"{i}.txt").write_text(f"a photo of {i} people riding horses along a beach at sunset")
    model, preprocess = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai", device=DEVICE)

    @torch.no_grad()
    def plain():
        total = 0
        for files in in_batches(sorted(tmp_path.glob("*.jpg")), 32):
            images = torch.stack([preprocess(Image.open(file)) for file in files]).to(DEVICE)
            tokens = open_clip.tokenize([file.with_suffix(".txt").read_text() for file in files]).to(DEVICE)
            total += float((model.encode_image(images, True) * model.encode_text(tokens, True)).sum())
        return total / count

    metrics = load_metrics(["clip"], dataclasses.asdict(MetricWeights()), torch.device(DEVICE))

    def ours():
        monkeypatch.setattr("fastguide.evaluation.clip.REMEMBERED_CAPTIONS", 0)  # or a repeat would find them all known
        return score(tmp_path, count, None, metrics, 32)["clip"].value

    if count == 16:
        assert ours() == pytest.approx(plain(), abs=1e-4)
    measure(
        ours if candidate == "fastguide" else plain, work="score", case=f"{count} photos", candidate=candidate, rounds=1
    )
