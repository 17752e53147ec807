import csv
import random
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("diffusers")
from fastguide.data.samples import Source
from fastguide.data.split import digest, split
from fastguide.workflows.backbone import Backbone
from fastguide.workflows.encoding import encode
from tests import tiny


def fill(tmp_path, change=lambda pipe: None, wanted=100, **settings):
    """The distinct images and prompts that were encoded, as counts, and the two data sets."""
    pipe, counts = tiny.pipeline("flux"), [0, 0]
    change(pipe)

    def count_images(_, inputs):
        counts[0] += int((inputs[0] != -1).flatten(1).any(1).sum())  # a black one is only measured

    pipe.vae.encoder.register_forward_pre_hook(count_images)
    pipe.text_encoder.register_forward_pre_hook(lambda _, inputs: counts.__setitem__(1, counts[1] + len(inputs[0])))
    backbone, source = Backbone(pipe, torch.device("cpu"), **settings), Source(tmp_path / "data")
    training, held_out, _ = encode(backbone, source, split(source, wanted, 4), "blurry", tmp_path / "cache")
    return counts, training, held_out


def cache_files(tmp_path):
    return sorted((tmp_path / "cache").rglob("*.safetensors"))


def test_each_thing_is_encoded_once_and_again_when_what_decides_it_changes(tmp_path):
    data = tiny.write_dataset(tmp_path / "data")
    prompts = len({path.read_text() for path in data.glob("*.txt")}) + 1  # and the negative one
    counts, training, held_out = fill(tmp_path)
    assert counts == [24, prompts]
    assert (len(training), len(held_out)) == (20, 4)
    assert fill(tmp_path)[0] == [0, 0]
    assert fill(tmp_path, size=16)[0] == [24, 0]
    assert fill(tmp_path, text_length=8)[0] == [0, prompts]
    assert fill(tmp_path, lambda pipe: pipe.vae.quant_conv.bias.detach().add_(1))[0] == [24, 0]
    assert fill(tmp_path, lambda pipe: pipe.text_encoder_2.shared.weight.detach().add_(1))[0] == [0, prompts]

    tiny.picture(99).save(data / "003.png")
    (data / "004.txt").write_text("the moon")
    counts, changed, changed_held_out = fill(tmp_path)
    assert counts == [1, 1]
    assert digest(changed.picks, changed_held_out.picks) != digest(training.picks, held_out.picks)


def test_the_strength_of_a_text_encoders_lora_decides_its_embeddings(tmp_path):
    peft = pytest.importorskip("peft")
    tiny.write_dataset(tmp_path / "data", 2)

    def with_lora(scale):
        def change(pipe):
            pipe.text_encoder.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]), "style")
            pipe.set_adapters("style", scale)

        return fill(tmp_path, change)[0]

    assert [with_lora(scale) for scale in (1.0, 1.0, 0.5)] == [[2, 3], [0, 0], [0, 3]]


@pytest.mark.parametrize("count", [30, 300])
def test_only_what_the_run_uses_is_encoded_and_its_size_is_stated_first(count, tmp_path, capsys):
    data = tiny.write_dataset(tmp_path / "data", count)
    for path in data.glob("*.txt"):
        path.write_text(f"a cat {path.stem}")
    assert fill(tmp_path, wanted=20)[0] == [24, 25]
    stated = re.search(rf"uses 24 of {count} samples.* about ([\d.]+)kB", capsys.readouterr().err)
    assert 1000 * float(stated[1]) == pytest.approx(sum(p.stat().st_size for p in cache_files(tmp_path)), rel=0.1)


def test_what_would_not_fit_the_disk_is_refused_before_any_image_is_encoded(tmp_path, monkeypatch):
    tiny.write_dataset(tmp_path / "data")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000))
    with pytest.raises(OSError, match=r"20.0kB free: choose another --cache"):
        fill(tmp_path)
    assert not list((tmp_path / "cache").glob("latents*"))


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9], lambda old: bytes(len(old))])
def test_damaged_entries_are_encoded_again(damage, tmp_path):
    tiny.write_dataset(tmp_path / "data", 3)
    counts, training, _ = fill(tmp_path)
    before = torch.utils.data.default_collate(list(training))
    for path in cache_files(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    again, training, _ = fill(tmp_path)
    assert again == counts
    torch.testing.assert_close(torch.utils.data.default_collate(list(training)), before, atol=0, rtol=0)


def test_an_image_that_is_cut_short_is_left_out_of_every_fill(tmp_path):
    path = tiny.write_dataset(tmp_path / "data", 3) / "001.png"
    path.write_bytes(path.read_bytes()[:200])
    assert [len(fill(tmp_path)[1]) for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(("wanted", "held"), [(25, 8), (1000, 256)])
def test_the_split_follows_content_and_keeps_an_images_captions_and_copies_together(wanted, held, tmp_path):
    rows, found = [], set()
    for image in range(60):
        tiny.picture(image % 40).save(tmp_path / f"{image}.png")
        rows += [(f"{image}.png", f"picture {image % 40}: caption {image}, {n}") for n in range(3)]
    for seed in range(3):
        random.Random(seed).shuffle(rows)
        with (tmp_path / "metadata.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("file_name", "text"), *rows])
        chosen = split(Source(tmp_path), wanted, held)
        found.add(tuple(pick.caption for pick in chosen.training + chosen.held_out))
        training, held_out = ([pick.caption.split(":")[0] for pick in side] for side in chosen[:2])
        assert len(set(held_out)) == len(held_out) == 8
        assert not set(held_out) & set(training)
        rest = sum(text.split(":")[0] not in held_out for _, text in rows)
        assert 0.8 * min(wanted, rest) <= len(training) <= min(wanted, rest)
    assert len(found) == 1
