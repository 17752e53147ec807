"""Loading and placing models. The meta device stands in for a GPU where only the placing is looked at."""

from unittest.mock import Mock

import pytest
import torch

import fastguide as fg

d = pytest.importorskip("diffusers")
from accelerate import cpu_offload  # noqa: E402

from fastguide.workflows import placement  # noqa: E402
from fastguide.workflows.backbone import Backbone  # noqa: E402
from fastguide.workflows.generation import generate, ready_to_sample  # noqa: E402
from fastguide.workflows.loading import load_pipeline  # noqa: E402
from fastguide.workflows.options import ModelOptions  # noqa: E402
from tests import tiny  # noqa: E402

CPU, GPU, GIB = torch.device("cpu"), torch.device("meta"), 1 << 30


class Model(torch.nn.Module):
    """So many GiB of weights, which only notes where it is sent."""

    def __init__(self, gib):
        super().__init__()
        self.register_buffer("weights", torch.empty(int(gib * GIB), dtype=torch.uint8, device="meta"))
        self.device = CPU

    def to(self, device):
        self.device = device


def sized(encoders, transformer):
    parts = {"text_encoder": Model(encoders), "transformer": Model(transformer), "vae": Model(0.2)}
    return Mock(components=parts, **parts)


@pytest.mark.parametrize(
    ("encoders", "transformer", "free", "expected"),
    [
        (9, 22, 78, "to"),
        (9, 22, 31, "enable_model_cpu_offload"),
        (9, 22, 23, "enable_sequential_cpu_offload"),
        (10.4, 4.6, 20, "enable_model_cpu_offload"),
    ],
)
def test_sampling_takes_the_fastest_placement_that_fits(encoders, transformer, free, expected, monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda device: free * GIB)
    placement.place_for_calls(pipe := sized(encoders, transformer), GPU, "auto", 6 * GIB)
    assert [call[0] for call in pipe.method_calls] == [expected]


@pytest.mark.parametrize(("free", "streamed"), [(38, False), (23, True)])
def test_in_training_the_encoders_and_the_denoiser_take_turns(free, streamed, monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda device: free * GIB)
    monkeypatch.setattr(placement, "cpu_offload", stream := Mock())
    pipe = sized(9, 22)
    pipe.text_encoder.to(GPU)

    def places():
        return [model.device for model in pipe.components.values()]

    with placement.taking_a_turn(pipe, "text_encoder", GPU, "auto", 3 * GIB):
        assert places() == [GPU, CPU, GPU]
    with placement.taking_a_turn(pipe, "transformer", GPU, "auto", 15 * GIB):
        assert places() == [CPU, CPU if streamed else GPU, GPU]
        assert stream.called == streamed
    assert places() == [GPU, CPU, CPU]


@pytest.mark.parametrize("offload", ["models", "layers"])
@pytest.mark.parametrize("family", tiny.IMAGE_FAMILIES)
def test_offloading_and_decoding_one_at_a_time_change_no_image(family, offload, monkeypatch):
    # diffusers asks for the device "cpu:0", to which accelerate cannot move a parameter.
    monkeypatch.setattr("accelerate.cpu_offload", lambda model, _, **options: cpu_offload(model, CPU, **options))
    backbone, decoded = Backbone(tiny.pipeline(family), CPU, tiny.SIZE, offload=offload), []
    backbone.pipe.vae.decoder.register_forward_pre_hook(lambda _, inputs: decoded.append(len(inputs[0])))

    def images():
        schedule = fg.Interval(2, 0, 0.01)
        found, _ = generate(backbone, schedule, ["a cat", "a dog"], [0, 1], num_inference_steps=2)
        return torch.tensor([list(image.tobytes()) for image in found])

    whole = images()
    monkeypatch.setattr("fastguide.workflows.generation.SMALL_SIDE", tiny.SIZE - 1)
    ready_to_sample(backbone)
    assert all((images() - whole).abs().max() <= 1 for _ in range(2))
    assert decoded == [2, 1, 1, 1, 1]
    assert hasattr(backbone.pipe.transformer, "_hf_hook")


@pytest.mark.parametrize("family", tiny.IMAGE_FAMILIES)
def test_training_layer_by_layer_changes_no_velocity_and_is_undone(family, monkeypatch):
    pipe, x, s = tiny.pipeline(family), torch.rand(2, 3, tiny.SIZE, tiny.SIZE), torch.tensor([0.2, 0.7])
    monkeypatch.setattr(type(pipe), "_execution_device", CPU)  # as diffusers finds it when the VAE is on a GPU
    backbone = Backbone(pipe, CPU, tiny.SIZE, offload="layers")
    expected = backbone.velocity(latents := backbone.encode_images(x), s, backbone.encode_prompts(["a cat", "a dog"]))
    models = torch.nn.ModuleList(placement.models_of(pipe, ""))
    weights = list(models.parameters())
    with backbone.turn_of("text_encoder", 0):
        prompts = backbone.encode_prompts(["a cat", "a dog"])
        assert pipe.text_encoder.device.type == "meta"
    with backbone.turn_of("transformer", 0):
        assert torch.equal(backbone.velocity(latents, s, prompts), expected)
        assert pipe.transformer.device.type == "meta"
    assert list(map(id, models.parameters())) == list(map(id, weights))
    assert not any(hasattr(layer, "_hf_hook") for layer in models.modules())


@pytest.mark.parametrize(
    ("family", "device", "dtype", "transformer", "others"),
    [
        ("sana", "cuda", "auto", torch.float32, torch.bfloat16),
        ("sana", "cuda", "float16", torch.float16, torch.bfloat16),
        ("sd3", "mps", "auto", torch.bfloat16, torch.bfloat16),
        ("sd3", "cpu", "auto", torch.float32, torch.float32),
    ],
)
def test_each_component_gets_its_dtype(family, device, dtype, transformer, others, tmp_path):
    tiny.pipeline(family).save_pretrained(tmp_path)
    pipe = load_pipeline(str(tmp_path), torch.device(device), ModelOptions(dtype=dtype))
    assert (pipe.transformer.dtype, pipe.vae.dtype, pipe.text_encoder.dtype) == (transformer, others, others)
    backbone = Backbone(pipe, CPU, tiny.SIZE)
    assert len(generate(backbone, fg.Constant(2), ["a cat"], [0], num_inference_steps=2)[0]) == 1


@pytest.fixture
def download(monkeypatch, tmp_path):
    """Stands in for the Hub, which has only gated models."""
    from huggingface_hub.errors import GatedRepoError

    monkeypatch.chdir(tmp_path)
    mock = Mock(side_effect=GatedRepoError("401", response=Mock(headers={})))
    monkeypatch.setattr("diffusers.configuration_utils.hf_hub_download", mock)
    return mock


@pytest.mark.usefixtures("download")
@pytest.mark.parametrize("name", ["owner/model", "hf://owner/model"])
def test_a_gated_model_says_to_log_in(name):
    with pytest.raises(PermissionError, match=r"^owner/model is gated.*hf auth login"):
        load_pipeline(name, CPU, ModelOptions())


@pytest.mark.parametrize(("model", "lora"), [("runs/pipelin", ""), ("pipeline", ""), ("a/b/c", ""), ("a/b", "a/lora")])
def test_a_mistyped_folder_is_not_sought_on_the_hub(model, lora, download, tmp_path):
    (tmp_path / "runs").mkdir()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_pipeline(model, CPU, ModelOptions(lora=lora))
    download.assert_not_called()
