"""`fastguide calibrate`, and its plan in `sample` and `eval`."""

import json
import re
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import fastguide as fg
from fastguide.runtime.outputs import refuse_foreign
from fastguide.sampling.report import Report
from fastguide.schedules import Provenance
from fastguide.schedules.fixed import IntervalDial
from fastguide.workflows.calibration_prompts import PROMPTS

Image = pytest.importorskip("PIL.Image")
d, tf = map(pytest.importorskip, ("diffusers", "transformers"))
from tests import tiny  # noqa: E402

STEPS = ("--steps", 8)


def test_it_needs_only_a_model_and_its_plan_serves_sample(folders, run, tmp_path, monkeypatch):
    model, out = folders / "flux", tmp_path / "plan"
    rows, show = [], Report.show
    monkeypatch.setattr(Report, "show", lambda report, call: rows.append(call.rows) or show(report, call))
    output = run("calibrate", model, *STEPS, "--out", out).output
    assert sum(rows) <= 8 * 8
    shares = dict(re.findall(r"\| (\w.*?) +\| +(\d+)%", output))
    assert [shares[name] for name in ("stock", "plan at speed 2", "4 steps", "plan at speed 4")] == [
        "100",
        "50",
        "50",
        "25",
    ]
    assert (out / "trial.png").read_bytes().startswith(b"\x89PNG")
    # Flux's own call is not guided, and that of `sample` is.
    assert [(r.samples, r.course.weights.max()) for r in fg.load_plan(out).recordings] == [(1, 0), (1, 4)]

    def sampled(name, *options):
        run("sample", model, "--prompt", "a red cat", "--out", tmp_path / name, *options)
        return np.array(Image.open(tmp_path / name / "00000-a-red-cat.png"), float)

    stock, ours, fewer = sampled("a", *STEPS), sampled("b", *STEPS, "--plan", out), sampled("c", "--steps", 4)
    assert 0 < np.abs(ours - stock).mean() < np.abs(fewer - stock).mean()
    assert json.loads((tmp_path / "b/metadata.jsonl").read_text())["speed"] == 2
    for options, message in [(("--speed", 2), "give --plan"), (("--plan", out), "another backbone")]:
        arguments = "--prompt", "a cat", "--out", tmp_path / message, *options
        assert message in run("sample", folders / "sd3", *arguments, fails=True).output


@pytest.mark.filterwarnings("ignore:.*to stay within")
def test_sample_plots_its_weights_when_a_plan_runs_other_steps_for_another_batch(folders, run, tmp_path, monkeypatch):
    run("calibrate", folders / "sd3", *STEPS, "--tried", 0, "--out", tmp_path / "plan")
    speeds, runs = iter([2, 1.5, 2]), []

    def varying(pipe, plan, **options):
        return fg.guide(pipe, plan=plan.at_speed(next(speeds)) if options.get("record") else plan, **options)

    monkeypatch.setattr("fastguide.workflows.generation.guide", varying)
    monkeypatch.setattr("fastguide.workflows.generation.plot_omega", lambda *given: runs.extend(given[:2]))
    options = "--images", 3, "--batch-size", 1, "--plan", tmp_path / "plan", "--out", tmp_path / "out"
    run("sample", folders / "sd3", "--prompt", "a cat", *STEPS, *options)
    assert (len(runs[0]), runs[1]["a cat"].shape) == (4, (4, 2))


def test_a_video_model_decodes_only_what_it_shows_in_tiles_and_in_float32(run, tmp_path, monkeypatch):
    (pipe := tiny.pipeline("wan")).save_pretrained(tmp_path / "wan")
    decoded, decode = [], type(pipe.vae).decode

    def noting(vae, latents, **options):
        decoded.append((vae.dtype, vae.use_tiling, latents.shape[2:]))
        return decode(vae, latents, **options)

    monkeypatch.setattr(type(pipe.vae), "decode", noting)
    (tmp_path / "prompts.txt").write_text("a red cat\na blue dog\n")
    options = "--steps", 4, "--height", 16, "--width", 32, "--frames", 5, "--max-sequence-length", 4, "--pictures", 3
    arguments = "--prompts", tmp_path / "prompts.txt", "--dtype", "bfloat16", "--out", tmp_path / "plan"
    run("calibrate", tmp_path / "wan", *arguments, *options)
    assert fg.load_plan(tmp_path / "plan").samples == 3
    assert decoded == [(torch.float32, True, (2, 2, 4))] * 6
    assert (tmp_path / "plan/trial.png").exists()


def stable_diffusion(name, folder):
    from tests.pipelines import zoo

    pipe = zoo.case(name).pipe
    if "XL" in name:
        clips = tiny._clip(tf.CLIPTextModel, 8), tiny._clip(tf.CLIPTextModelWithProjection, 8)
        pipe.register_modules(text_encoder=clips[0], text_encoder_2=clips[1], tokenizer_2=tiny.tokenizer())
    else:
        pipe.register_modules(text_encoder=tiny._clip(tf.CLIPTextModel))
    pipe.register_modules(tokenizer=tiny.tokenizer())
    pipe.save_pretrained(folder)
    return pipe


@pytest.mark.parametrize("name", ["SDXL", "SD 1.5"])
def test_calibrate_sample_and_eval_take_stable_diffusion(name, folders, run, tmp_path):
    pipe, out = stable_diffusion(name, model := tmp_path / "model"), tmp_path / "plan"
    run("calibrate", model, *STEPS, "--negative-prompt", "blurry", "--out", out)
    pictures = []
    for options in ((), ("--plan", out, "--speed", 2)):
        run("sample", model, "--prompt", "a red cat", *STEPS, *options, "--out", folder := tmp_path / str(len(options)))
        pictures.append(np.array(Image.open(folder / "00000-a-red-cat.png"), float))
    stock = pipe("a red cat", num_inference_steps=8, generator=torch.Generator().manual_seed(0)).images[0]
    assert np.abs(pictures[0] - np.array(stock)).max() <= 1
    assert np.abs(pictures[1] - pictures[0]).mean() < 2
    options = "--metrics", "dinov2", "--dinov2", folders / "judge", "--samples", 4, "--sweep", "none", "--schedule", 2
    output = run("eval", model, folders / "data", *STEPS, *options, "--plan", out, "--out", tmp_path / "eval").output
    assert "| 8.0 |" in output


def test_an_image_a_scheduler_and_any_other_argument(run, tmp_path):
    stable_diffusion("SD 1.5 image-to-image", tmp_path / "model")
    tiny.picture(0, (32, 32)).save(tmp_path / "start.png")
    options = "--image", tmp_path / "start.png", "--option", "strength=0.5", "--steps", 16, "--out", tmp_path / "plan"
    run("calibrate", tmp_path / "model", *options, "--scheduler", "DPMSolverMultistep,algorithm_type=sde-dpmsolver++")
    (recording,) = fg.load_plan(tmp_path / "plan").recordings
    assert (len(recording.course.times), recording.course.churn > 0) == (8, True)
    for wrong, message in [
        (("--frames", 5), "takes no num_frames"),
        (("--option", "strength"), "NAME=VALUE"),
        (("--scheduler", "Eulr"), "no scheduler 'Eulr'"),
        (("--scheduler", "DDIM,clip=true"), "no setting clip"),
    ]:
        assert message in run("calibrate", tmp_path / "model", *options, *wrong, fails=True).output


def test_an_unconditional_model_an_existing_plan_and_another_models_folder(folders, run, tmp_path):
    unet = d.UNet2DModel(
        8,
        block_out_channels=(4,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=2,
        attention_head_dim=2,
    )
    d.DDPMPipeline(unet, d.DDPMScheduler()).save_pretrained(model := tmp_path / "model")
    for _ in range(2):
        run("calibrate", model, *STEPS, "--out", out := tmp_path / "plan")
    before = (out / "plan.safetensors").read_bytes()
    assert "plan at speed 2" in run("calibrate", model, *STEPS, "--plan", out, "--out", tmp_path / "trial").output
    assert "plan of another model" in run("calibrate", folders / "sd3", "--out", out, fails=True).output
    (out / "plan.model").unlink()  # as the last release left its folders
    assert "plan of another model" in run("calibrate", folders / "sd3", "--out", out, fails=True).output
    assert (out / "plan.safetensors").read_bytes() == before


def test_a_video_to_start_from_and_files_that_are_none(run, tmp_path):
    d.WanVideoToVideoPipeline.from_pipe(tiny.pipeline("wan")).save_pretrained(tmp_path / "wan")
    first, *others = (tiny.picture(seed, (16, 16)) for seed in range(5))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=others)
    options = "calibrate", tmp_path / "wan", *STEPS, "--resolution", 16, "--tried", 0, "--out", tmp_path / "plan"
    run(*options, "--option", f"video={tmp_path / 'clip.gif'}", "--option", "strength=0.5")
    assert repr(fg.load_plan(tmp_path / "plan")).startswith("<Plan at speed 2, 1 samples of 4 steps")
    assert "gone.mp4" in run(*options, "--option", "video=gone.mp4", fails=True).stderr
    assert (
        "model_index.json: not an image"
        in run(*options, "--image", tmp_path / "wan/model_index.json", fails=True).stderr
    )


def test_the_first_of_eight_processes_records_the_guided_call_too(folders, run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fastguide.workflows.calibration.processes", Mock(rank=lambda: 0, count=lambda: 8, gather=lambda own: [own])
    )
    run("calibrate", folders / "flux", *STEPS, "--pictures", 16, "--tried", 0, "--out", tmp_path)
    assert [(r.samples, r.course.weights.max()) for r in fg.load_plan(tmp_path).recordings] == [(2, 0), (2, 4)]


def test_what_a_config_decides_is_refused_before_any_weights_load(folders, run, tmp_path, monkeypatch):
    stable_diffusion("SDXL", sdxl := tmp_path / "sdxl")
    stable_diffusion("SD 1.5 image-to-image", tmp_path / "img2img")
    tiny.pipeline("wan").save_pretrained(tmp_path / "wan")
    run("calibrate", folders / "sd3", "--steps", 4, "--tried", 0, "--out", plan := tmp_path / "plan")
    IntervalDial(2, 0, 1, middle=2, strongest=4).made_for(Provenance(fg.load_plan(plan).backbone)).save(
        schedule := tmp_path / "schedule"
    )
    for kind in (d.DiffusionPipeline, tf.PreTrainedModel):
        monkeypatch.setattr(kind, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
    sample, data = ("--prompt", "a cat"), (folders / "data", "--metrics", "dinov2", "--dinov2", folders / "judge")
    for message, *command in [
        ("calibrated for another backbone", "sample", folders / "flux", *sample, "--plan", plan),
        ("calibrated for another backbone", "eval", sdxl, *data, "--plan", plan),
        ("calibrated for another backbone", "calibrate", folders / "qwen", "--plan", plan),
        ("trained for another backbone", "sample", folders / "sana", *sample, "--schedule", schedule),
        ("trained for another backbone", "eval", folders / "z-image", *data, "--schedule", schedule),
        ("makes videos", "sample", tmp_path / "wan", *sample),
        ("needs an image", "eval", tmp_path / "img2img", *data),
        ("takes no num_frames", "calibrate", sdxl, "--frames", 5),
        ("takes no max_sequence_length", "sample", sdxl, *sample, "--max-sequence-length", 5),
        ("multiple of 4", "sample", sdxl, *sample, "--resolution", 30),
        ("multiple of 8", "train", folders / "flux", folders / "data", "--resolution", 30),
        ("training takes", "train", sdxl, folders / "data"),
    ]:
        assert message in run(*command, "--out", tmp_path / "out", fails=True).stderr


def test_the_trial_from_python_leaves_out_warm_up_and_has_the_caches(monkeypatch):
    pipe, clock = tiny.pipeline("flux"), [0.0]
    options = {"num_inference_steps": 12, "height": 32, "width": 32, "max_sequence_length": 4}
    with fg.guide(pipe, speed=2) as report:
        pipe("a red cat", **options)
    waits = iter([50.0])  # the first pass of all compiles something
    pipe.transformer.register_forward_hook(lambda *_: clock.append(clock.pop() + next(waits, 1.0)))
    monkeypatch.setattr("fastguide.workflows.trial._now", lambda: 1 + clock[0])
    rows = fg.try_plan(pipe, report.plan, "a blue dog", speeds=[2, 3], caches=True, **options).rows
    assert [rows[f"plan at speed {speed}"][:2] for speed in (2, 3)] == [(0.5, 2), (pytest.approx(1 / 3), 3)]
    assert rows["plan at speed 2"].psnr > rows["6 steps"].psnr + 6
    assert rows["TaylorSeer, 1 in 3"].psnr < rows["stock"].psnr
    assert not pipe.transformer.is_cache_enabled


def test_a_killed_command_still_knows_its_files(tmp_path):
    code = """
import os, pathlib, sys
from fastguide.runtime.files import write_atomically
from fastguide.runtime.outputs import own_files
with own_files(out := pathlib.Path(sys.argv[1]), ["a", "b"]):
    write_atomically(out / "a", sys.argv[2])
    os._exit(0)
"""
    for content in ("first", "second", "third"):
        subprocess.run([sys.executable, "-c", code, tmp_path, content], check=True)
    (tmp_path / "a").write_text("mine")
    with pytest.raises(FileExistsError, match="in the way"):
        refuse_foreign(tmp_path, ["a"])


def test_a_file_of_the_users_is_never_replaced(run, tmp_path):
    (tmp_path / "plan.json").write_text("mine")
    assert "in the way" in run("calibrate", "nowhere", "--out", tmp_path, fails=True).output
    assert (tmp_path / "plan.json").read_text() == "mine"


@pytest.mark.parametrize("count", [0, 1, 2, 7, 20])
def test_held_out_prompts_are_never_calibrated_on(count):
    from fastguide.workflows.calibration import split_prompts

    used, held_out = split_prompts([f"prompt {i}" for i in range(count)] * 2, 16, 4)
    assert (len(used), len(held_out)) == (16, 4)
    assert not set(used) & set(held_out)
    assert count or {*used, *held_out} == set(PROMPTS)
