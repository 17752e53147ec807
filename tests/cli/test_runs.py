"""The commands on models, files and machines as users have them."""

import json
import re
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import fastguide as fg
from fastguide.runtime import processes
from fastguide.training.settings import make_settings
from fastguide.workflows.options import FITTED
from tests.cli.test_train import command


def listing(folder):
    return [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]


def test_bf16_legacy_text_and_a_resume_inside_the_data_folder(folders, run, tmp_path):
    from tests import tiny

    data = tiny.write_dataset(tmp_path / "data", 8)
    (data / "000.txt").write_bytes("a café".encode("cp1252"))
    (tmp_path / "prompts.txt").write_bytes("a café".encode("cp1252"))
    shared = ["--dtype", "bfloat16", "--encoding", "cp1252"]
    arguments = command(folders, data / "run", "sd3", "--steps", 2, "--cache", data / "cache", *shared)
    arguments[2] = data
    run(*arguments)
    first = fg.load_schedule(data / "run")
    (tmp_path / "moved.py").write_text("# a comment\n" + (folders / "own.py").read_text())
    run(*arguments, "--resume", "--reward", f"{tmp_path / 'moved.py'}:redness")
    assert torch.equal(fg.load_schedule(data / "run").weights, first.weights)

    options = ["--prompts", tmp_path / "prompts.txt", "--schedule", data / "run", "--steps", 3, *shared]
    run("sample", folders / "sd3", "--out", tmp_path / "s", *options)
    assert listing(tmp_path / "s") == [
        {
            "file_name": "00000-a-café.png",
            "text": "a café",
            "seed": 0,
            "schedule": str(data / "run"),
            "steps": 3,
            "negative_prompt": first.provenance.negative_prompt,
            "model": str(folders / "sd3"),
        }
    ]


def test_sample_with_a_lora_is_the_stock_pipeline_with_it(folders, run, tmp_path):
    peft = pytest.importorskip("peft")
    from tests import tiny

    pipe = tiny.pipeline("sd3")
    pipe.transformer.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_v"], init_lora_weights=False))
    pipe.save_lora_weights(tmp_path / "lora", peft.get_peft_model_state_dict(pipe.transformer))
    common = ["sample", folders / "sd3", "--prompt", "a cat", "--schedule", 3]
    run(*common, "--lora", tmp_path / "lora", "--lora-scale", 8, "--out", tmp_path / "s")
    found = np.asarray(Image.open(tmp_path / "s/00000-a-cat.png"), float)
    assert [(row["steps"], row["negative_prompt"], row["lora_scale"]) for row in listing(tmp_path / "s")] == [
        (28, "", 8)
    ]

    def gap(scale):
        pipe.set_adapters("default", scale)
        options = {"num_inference_steps": 28, "negative_prompt": "", "guidance_scale": 4, "output_type": "pil"}
        return np.abs(found - np.asarray(tiny.call(pipe, ["a cat"], **options)[0])).max()

    assert gap(8) <= 1 < gap(0)
    safetensors.torch.save_file({"unet.up.lora_A.weight": torch.ones(2, 2)}, other := tmp_path / "other.safetensors")
    assert "is not a LoRA for" in run(*common, "--lora", other, "--out", tmp_path / "t", fails=True).stderr


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("train", "metrics.jsonl"),
        ("train", "pictures"),
        ("train", "learned/notes.txt"),
        ("train", "trade-off.png"),
        ("train", "pictures/000002-omega.png"),
        ("sample", "metadata.jsonl"),
        ("sample", "omega.png"),
        ("demo", "samples.png"),
        ("demo", "schedule.safetensors"),
    ],
)
def test_no_command_replaces_a_file_of_the_users(name, file, folders, run, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("mine\n")
    inputs = {"train": ["no model", folders / "data"], "sample": ["no model", "--prompt", "a"], "demo": []}
    assert re.search("in the way|already holds", run(name, *inputs[name], "--out", tmp_path, fails=True).stderr)
    assert (tmp_path / file).read_text() == "mine\n"


def test_the_demo_replaces_its_own_files_until_one_is_edited(run, tmp_path, monkeypatch):
    def demo(testbed, out, **options):
        (out / "omega.png").write_bytes(np.random.default_rng().bytes(8))
        return {}

    monkeypatch.setattr("fastguide.demo.digits.digits_testbed", Mock())
    monkeypatch.setattr("fastguide.demo.digits.run_demo", demo)
    monkeypatch.setattr("fastguide.demo.digits.show_plan", Mock(return_value={}))
    for _ in range(2):
        run("demo", "--out", tmp_path)
    (tmp_path / "omega.png").write_text("annotated")
    assert "omega.png is in the way" in run("demo", "--out", tmp_path, fails=True).stderr


@pytest.mark.parametrize(
    "fail",
    [
        lambda *_, **__: torch.empty(1 << 62, dtype=torch.uint8),
        Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
        Mock(side_effect=RuntimeError("MPS backend out of memory")),
    ],
)
def test_running_out_of_memory_is_one_line_of_advice(fail, folders, run, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.DiffusionPipeline.from_pretrained", fail)
    (line,) = run("sample", folders / "sd3", "--prompt", "a", "--out", tmp_path, fails=True).stderr.splitlines()
    assert line.startswith("Error: out of memory: lower --batch-size")


def test_every_number_that_help_gives_as_a_default_is_one_that_a_run_uses(folders, run, tmp_path, monkeypatch):
    monkeypatch.setattr("fastguide.workflows.training.train", train := Mock(side_effect=KeyboardInterrupt))
    options = ["--out", tmp_path, "--cache", folders / "cache", "--reward", "none", "--judge", "none"]
    run("train", folders / "sd3", folders / "data", *options, fails=True)
    from fastguide.cli.train import train as declared

    used = train.call_args.kwargs
    assert used["shift"] == 3
    for option in declared.params:
        if option.name in vars(make_settings("rollout")):
            shown = re.search(rf"(default|rollout): {used[option.name]}[],]", option.help)
            assert bool(shown) == (option.name not in FITTED), option.name


def test_processes_wait_for_one_another_far_longer_than_nccl_would(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("accelerate.PartialState", state := Mock(return_value=Mock(num_processes=1)))
    processes.join(torch.device("cpu"))
    assert state.call_args.kwargs["timeout"].total_seconds() >= 12 * 3600
