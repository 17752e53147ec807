import copy
import json

import pytest
import torch

import fastguide as fg

peft, accelerate = pytest.importorskip("peft"), pytest.importorskip("accelerate")
from fastguide.runtime.fingerprints import fingerprint  # noqa: E402
from tests import tiny  # noqa: E402
from tests.data.files import write  # noqa: E402

QUICK = {"objective": "mmd-sc", "steps": 2, "batch_size": 4, "sampling_steps": 2, "features": "latents", "held_out": 2}


def redness(images, captions):
    return images[:, 0].mean((1, 2))


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("fastguide.evaluation.plots.save", lambda figure, path: None)  # the commands' tests draw
    data = tiny.write_dataset(tmp_path / "data", 12)

    def run(pipe, out="run", data=data, **options):
        options = QUICK | {"reward": redness, "cache": tmp_path / "cache"} | options
        return fg.train_pipeline(pipe, data, out=tmp_path / out, **options)

    return run


def with_lora(pipe):
    config = peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False, lora_dropout=0.5)
    pipe.transformer.add_adapter(config, "style")
    return pipe


def state(pipe):
    models = torch.nn.ModuleList(part for part in pipe.components.values() if isinstance(part, torch.nn.Module))
    flags = [weight.requires_grad for weight in models.parameters()], [layer.training for layer in models.modules()]
    return fingerprint(*models), flags, copy.deepcopy(dict(pipe.config)), sorted(vars(pipe)), pipe.vae.use_slicing


def test_a_lora_is_trained_for_and_the_pipeline_is_left_as_found(train):
    pipe = with_lora(tiny.pipeline("flux"))
    pipe.transformer.train()
    before = state(pipe)
    schedule = train(pipe)
    assert state(pipe) == before
    assert torch.equal(train(pipe, "again").weights, schedule.weights)  # so dropout was off
    assert not torch.equal(train(tiny.pipeline("flux"), "plain").weights, schedule.weights)

    with pytest.raises(ValueError, match="the reward is not what the run started with"):
        train(pipe, resume=True, reward=lambda *inputs: -redness(*inputs))
    assert state(pipe) == before
    with fg.guide(pipe, omega=schedule):
        assert tiny.call(pipe).isfinite().all()
    pipe.set_adapters("style", 0.999)
    with pytest.raises(ValueError, match="weights was"):
        train(pipe, resume=True)


def test_the_order_and_the_names_of_the_files_change_nothing(train, tmp_path):
    (renamed := tmp_path / "renamed").mkdir()
    for path in (tmp_path / "data").iterdir():
        (renamed / f"{int(path.stem) * 5 % 12:03}{path.suffix}").write_bytes(path.read_bytes())
    pipe = tiny.pipeline("sd3")
    assert torch.equal(train(pipe).weights, train(pipe, "other", renamed).weights)


def test_a_pipeline_that_its_owner_offloads_gives_the_same_schedule(train):
    pipe = tiny.pipeline("flux")
    expected = train(pipe)
    for model in (pipe.transformer, pipe.text_encoder_2):
        accelerate.cpu_offload(model, torch.device("cpu"))
    schedule = train(pipe, "offloaded")
    assert pipe.transformer.device.type == "meta"
    assert schedule.provenance == expected.provenance
    assert torch.equal(schedule.weights, expected.weights)


def test_a_pipeline_under_model_offloading_stays_so(train):
    pipe = tiny.pipeline("sd3")
    expected, images = train(pipe), tiny.call(pipe)
    pipe.enable_model_cpu_offload(device="cpu")
    assert torch.equal(train(pipe, "offloaded").weights, expected.weights)
    assert hasattr(pipe.transformer, "_hf_hook")
    assert torch.equal(tiny.call(pipe), images)


def test_weights_stored_in_8_bits_and_computed_in_bf16(train):
    pipe = tiny.pipeline("flux").to(torch.bfloat16)
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    schedule = train(pipe, objective="rollout", probe_size=4)
    assert schedule.weights.dtype == torch.float32
    assert schedule.weights.isfinite().all()
    assert torch.float8_e4m3fn in {weight.dtype for weight in pipe.transformer.parameters()}


def test_a_weight_that_wraps_its_values_and_scales_as_torchao_does_is_keyed_on_both():
    from torch.testing._internal.two_tensor import TwoTensor

    def key(value, scale):
        layer = torch.nn.Module()
        layer.register_buffer("weight", TwoTensor(torch.full((2,), value), torch.full((2,), scale)))
        return fingerprint(layer)

    assert key(1.0, 2.0) == key(1.0, 2.0)
    assert len({key(1.0, 2.0), key(1.0, 3.0), key(0.0, 2.0)}) == 3


def test_a_released_checkpoint_resumes(train, tmp_path):
    """Release 0.1 kept no sketches and fewer settings, and its digest and count were of the whole folder."""
    import safetensors.torch

    pipe, path = tiny.pipeline("flux"), tmp_path / "run/checkpoint.safetensors"
    expected = train(pipe)
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastguide"])
    del header["machine"], header["identity"]["max_samples"], header["identity"]["dtype"]
    header["identity"] |= {"data": "0" * 24, "samples": 11}
    tensors = {k: v for k, v in safetensors.torch.load(path.read_bytes()).items() if not k.startswith("behaviour.")}
    path.write_bytes(safetensors.torch.save(tensors, {"fastguide": json.dumps(header)}))
    assert torch.equal(train(pipe, resume=True).weights, expected.weights)
    with pytest.raises(ValueError, match="negative_prompt was"):
        train(pipe, resume=True, negative_prompt="a dog")


def test_pairs_in_memory_give_the_schedule_of_their_folder(train, tmp_path):
    pipe, files = tiny.pipeline("sd3"), sorted((tmp_path / "data").glob("*.png"), reverse=True)
    pairs = [(file.read_bytes(), file.with_suffix(".txt").read_text()) for file in files]
    assert torch.equal(train(pipe).weights, train(pipe, "pairs", pairs).weights)
    rows = [{"image": tiny.picture(number), "text": text} for number, (_, text) in enumerate(pairs)]
    assert train(pipe, "rows", rows).weights.isfinite().all()


@pytest.mark.parametrize(
    "files",
    [{"a.txt": "a fox"}, {"a.csv": "prompt\na fox"}, {"a.json": '["a fox"]'}, {"a.jsonl": '{"prompt": "a fox"}'}, {}],
)
def test_prompts_alone_are_told_why_they_will_not_do(files, train, tmp_path):
    folder = write(tmp_path / "prompts", files or {"0.txt": "a fox", "1.txt": "a cat"})
    with pytest.raises(ValueError, match=r"Prompts alone will not do, since .* real ones"):
        train(tiny.pipeline("sd3"), data=folder.joinpath(*files))


def test_refusals(train):
    with pytest.raises(TypeError, match="text-to-image pipelines"):
        train(tiny.pipeline("wan"))
    with pytest.raises(TypeError, match="no setting dtype"):
        train(tiny.pipeline("flux"), dtype="float16")
