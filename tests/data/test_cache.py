import pytest
import torch

pytest.importorskip("diffusers")
from fastguide.workflows.backbone import Backbone
from fastguide.workflows.options import TrainOptions
from fastguide.workflows.training import _encode
from tests import tiny


def encode(tmp_path, change=lambda pipe: None, **settings):
    """How many images and prompts were encoded, and the two data sets."""
    pipe, counts = tiny.pipeline("flux"), [0, 0]
    change(pipe)
    for i, model in enumerate((pipe.vae.encoder, pipe.text_encoder)):
        model.register_forward_pre_hook(lambda _, inputs, i=i: counts.__setitem__(i, counts[i] + len(inputs[0])))
    backbone = Backbone(pipe, torch.device("cpu"), **settings)
    training, held_out, _ = _encode(backbone, tmp_path / "data", TrainOptions(cache=str(tmp_path / "cache")), 24)
    assert pipe.text_encoder is pipe.text_encoder_2 is None
    return counts, training, held_out


def test_each_thing_is_encoded_once_and_again_when_what_decides_it_changes(tmp_path):
    data = tiny.write_dataset(tmp_path / "data")
    prompts = len({path.read_text() for path in data.glob("*.txt")}) + 1  # and the negative one
    counts, training, held_out = encode(tmp_path)
    assert counts == [24, prompts]
    assert len(training) + len(held_out) == 24
    assert 0 < len(held_out) < 12
    assert encode(tmp_path)[0] == [0, 0]
    assert encode(tmp_path, size=16)[0] == [24, 0]
    assert encode(tmp_path, text_length=8)[0] == [0, prompts]
    assert encode(tmp_path, lambda pipe: pipe.vae.quant_conv.bias.detach().add_(1))[0] == [24, 0]
    assert encode(tmp_path, lambda pipe: pipe.text_encoder_2.shared.weight.detach().add_(1))[0] == [0, prompts]

    tiny.picture(99).save(data / "003.png")
    (data / "004.txt").write_text("the moon")
    counts, changed, changed_held_out = encode(tmp_path)
    assert counts == [1, 1]
    assert (changed.digest, changed_held_out.digest) != (training.digest, held_out.digest)
