"""The work behind each command, once its models are loaded, beside the plain way to do the same."""

import dataclasses
import itertools
import tempfile
from pathlib import Path

import pytest
import torch

import fastguide as fg
from benchmarks.measure import DEVICE

diffusers, open_clip = pytest.importorskip("diffusers"), pytest.importorskip("open_clip")
from PIL import Image, ImageOps  # noqa: E402

from fastguide.data.cache import EncodingCache  # noqa: E402
from fastguide.data.images import as_bytes  # noqa: E402
from fastguide.data.samples import Source  # noqa: E402
from fastguide.data.selection import select  # noqa: E402
from fastguide.data.split import split  # noqa: E402
from fastguide.evaluation.catalogue import MetricWeights  # noqa: E402
from fastguide.evaluation.metrics import Metric, load_metrics  # noqa: E402
from fastguide.evaluation.scoring import score  # noqa: E402
from fastguide.workflows.backbone import Backbone  # noqa: E402
from fastguide.workflows.comparison import Evaluation, Protocol  # noqa: E402
from fastguide.workflows.generation import write_samples  # noqa: E402
from tests import tiny  # noqa: E402

pytestmark = pytest.mark.thorough
SIDE, STEPS, BATCH = 64, 8, 8


@pytest.fixture(params=[16, 160])
def photos(request, tmp_path):
    """Photo-sized, with a caption of its own each."""
    for i in range(request.param):
        tiny.picture(i, (640, 480)).save(tmp_path / f"{i:03}.jpg")
        (tmp_path / f"{i:03}.txt").write_text(f"a photo of {i} people riding horses along a beach at sunset")
    return sorted(tmp_path.glob("*.jpg"))


def captions(files):
    return [file.with_suffix(".txt").read_text() for file in files]


@pytest.fixture
def fresh(tmp_path_factory):
    """Makes an empty folder, so that no round finds the last one's results."""
    return lambda: Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))


@pytest.fixture
def backbone():
    """A tiny Flux with one text encoder of T5-small's size."""
    from transformers import T5Config, T5EncoderModel

    pipe = tiny.pipeline("flux")
    pipe.text_encoder_2 = T5EncoderModel(T5Config(vocab_size=256)).eval()
    pipe.transformer = type(pipe.transformer).from_config(dict(pipe.transformer.config) | {"joint_attention_dim": 512})
    return Backbone(pipe.to(DEVICE), torch.device(DEVICE), SIDE, tiny.LENGTH)


@torch.no_grad()
def embedded(pipe, prompts):
    return pipe.encode_prompt(list(prompts), max_sequence_length=tiny.LENGTH)[:2]


def stock_images(pipe, prompts, negative, omega, first):
    """From embeddings, as a careful user would: those of the batch's prompts, and of the one negative prompt."""
    count = len(prompts[0])
    return pipe(
        prompt_embeds=prompts[0],
        pooled_prompt_embeds=prompts[1],
        negative_prompt_embeds=negative[0].expand(count, -1, -1),
        negative_pooled_prompt_embeds=negative[1].expand(count, -1),
        true_cfg_scale=omega + 1,
        generator=[torch.Generator().manual_seed(first + i) for i in range(count)],
        height=SIDE,
        width=SIDE,
        num_inference_steps=STEPS,
    ).images


@pytest.mark.parametrize("candidate", ["fastguide", "open_clip"])
def test_score(photos, candidate, measure, monkeypatch):
    model, preprocess = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai", device=DEVICE)

    @torch.no_grad()
    def plain():
        total = 0
        for files in itertools.batched(photos, 32):
            images = torch.stack([preprocess(Image.open(file)) for file in files]).to(DEVICE)
            tokens = open_clip.tokenize(captions(files)).to(DEVICE)
            total += float((model.encode_image(images, True) * model.encode_text(tokens, True)).sum())
        return total / len(photos)

    metrics = load_metrics(["clip"], dataclasses.asdict(MetricWeights()), torch.device(DEVICE))

    def ours():
        monkeypatch.setattr("fastguide.pretrained.clip.REMEMBERED_CAPTIONS", 0)  # or a repeat would find them all known
        return score(select(Source(photos[0].parent), copies=True), None, metrics, 32)["clip"].value

    if len(photos) == 16:
        assert ours() == pytest.approx(plain(), abs=1e-4)
    call = ours if candidate == "fastguide" else plain
    measure(call, work="score", case=f"{len(photos)} photos", candidate=candidate, rounds=1)


@pytest.mark.parametrize("candidate", ["fastguide", "plain loop"])
def test_caching(photos, backbone, candidate, fresh, measure):
    def ours():
        cache = EncodingCache(fresh(), "images", "text", backbone.text_length)
        data = cache.fill(source := Source(photos[0].parent), split(source, len(photos), 0), backbone)[0]
        return next(data[i][0] for i, pick in enumerate(data.picks) if pick.position == 0)

    def plain():
        out = fresh()
        for number, files in enumerate(itertools.batched(photos, 64)):
            pixels = as_bytes(ImageOps.fit(Image.open(file), (SIDE, SIDE)) for file in files) / 255
            torch.save([backbone.encode_images(pixels), backbone.encode_prompts(captions(files))], out / f"{number}.pt")
        return torch.load(out / "0.pt")[0][0].cpu()

    torch.testing.assert_close(ours(), plain(), atol=0.05, rtol=0.05)
    call = ours if candidate == "fastguide" else plain
    measure(call, work="caching", case=f"{len(photos)} photos", candidate=candidate, rounds=3)


@pytest.mark.parametrize("candidate", ["fastguide", "plain loop"])
def test_sample_command(photos, backbone, candidate, fresh, measure):
    def ours():
        options = {"num_inference_steps": STEPS, "negative_prompt": "blurry"}
        write_samples(backbone, fg.Constant(3), captions(photos), out := fresh(), 0, BATCH, **options)
        del backbone.pipe.encode_prompt  # the command's memory of prompts
        return as_bytes([Image.open(next(out.glob("00000*.png")))])

    def plain():
        out, pipe = fresh(), backbone.pipe
        negative = embedded(pipe, ["blurry"])
        for number, prompts in enumerate(itertools.batched(captions(photos), BATCH)):
            images = stock_images(pipe, embedded(pipe, prompts), negative, 3, number * BATCH)
            for i, image in enumerate(images, number * BATCH):
                image.save(out / f"{i}.png")
        return as_bytes([Image.open(out / "0.png")])

    if len(photos) == 16:
        torch.testing.assert_close(ours(), plain(), atol=1, rtol=0)
    call = ours if candidate == "fastguide" else plain
    measure(call, work="sample command", case=f"{len(photos)} prompts", candidate=candidate, rounds=1)


@pytest.mark.parametrize("candidate", ["fastguide", "plain loop"])
def test_eval(photos, backbone, candidate, fresh, measure):
    """Three constant weights. The metric costs nothing here, since `test_score` times a real one."""
    weights, metric = (1.5, 4, 6.5), Metric(lambda images, _: as_bytes(images).float().mean((1, 2, 3)))
    drawn = [pick.caption for pick in select(Source(photos[0].parent)).picks]

    def ours():
        evaluation = Evaluation(backbone, {"clip": metric}, Protocol(0, BATCH, STEPS, "blurry"), fresh())
        rows = evaluation.run(select(Source(photos[0].parent)), {w: fg.Constant(w) for w in weights})
        del backbone.pipe.encode_prompt
        return [row.estimates["clip"].value for row in rows]

    def plain():
        totals, pipe = dict.fromkeys(weights, 0), backbone.pipe
        negative = embedded(pipe, ["blurry"])
        for number, prompts in enumerate(itertools.batched(drawn, BATCH)):
            embeddings = embedded(pipe, prompts)
            for omega in weights:
                images = stock_images(pipe, embeddings, negative, omega, number * BATCH)
                totals[omega] += metric.measure(images, prompts).sum()
        return [float(total) / len(photos) for total in totals.values()]

    if len(photos) == 16:
        assert ours() == pytest.approx(plain(), abs=0.01)
    call = ours if candidate == "fastguide" else plain
    measure(call, work="eval", case=f"{len(photos)} prompts", candidate=candidate, rounds=1)
