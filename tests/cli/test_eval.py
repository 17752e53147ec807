"""`fastguide eval` and `fastguide score`."""

import csv
import json
import math
import shutil

import pytest
import torch
from PIL import Image
from scipy import stats

import fastguide as fg
from fastguide.evaluation.metrics import LOADERS, Metric
from fastguide.runtime import processes
from fastguide.schedules import Provenance
from fastguide.workflows.options import PAPER_NEGATIVE
from tests.cli.two_processes import MEASURED, STAND_INS, colours, launch


@pytest.fixture
def plain_metrics(monkeypatch):
    """Stand-ins that cost nothing. The real ones are tested in tests/evaluation. Returns the images measured."""
    for name, loader in STAND_INS.items():
        monkeypatch.setitem(LOADERS, name, loader)
    return MEASURED


def test_eval_pairs_its_schedules_and_resumes(folders, run, tmp_path, plain_metrics, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fg.Constant(7.5).save("=a|b")
    arguments = ["eval", folders / "flux", folders / "data", "--schedule", "=a|b", "--out", "out"]
    arguments += ["--samples", 12, "--steps", 4]
    assert "=a\\|b" in run(*arguments).stdout
    rows = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    assert [row["passes"] for row in rows] == [8, 4, 7, 8, 8]
    assert rows[4]["clip_difference"] == rows[4]["dinov2_difference_ci95"] == 0 < rows[4]["clip_ci95"]
    assert 0 < rows[1]["clip_difference_ci95"] < rows[1]["clip_ci95"]
    assert list(csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines()))[4]["schedule"] == "'=a|b"
    assert {"grid.png", "trade-off.png", "results.md"} <= {path.name for path in (tmp_path / "out").iterdir()}

    plain_metrics.clear()
    run(*arguments)
    assert not plain_metrics
    assert json.loads((tmp_path / "out/results.json").read_text())["rows"] == rows
    run(*arguments, "--seed", 50)
    assert len(plain_metrics) == 4 * 12 * 2  # the four distinct schedules again, and not the real images


def test_eval_in_two_processes_gives_the_same_table(folders, run, tmp_path, plain_metrics):
    arguments = ["eval", folders / "flux", folders / "data", "--samples", 12, "--batch-size", 4, "--steps", 2, "--out"]
    run(*arguments, tmp_path / "one")
    launch(tmp_path, *arguments, tmp_path / "two")
    one, two = (json.loads((tmp_path / name / "results.json").read_text())["rows"] for name in ("one", "two"))
    assert [row | {"seconds": 0} for row in two] == [pytest.approx(row | {"seconds": 0}, abs=1e-5) for row in one]


@pytest.fixture
def evaluate(folders, run, tmp_path, plain_metrics):
    """One cheap schedule, in two batches. Returns results.json without its timings, or a refusal's message."""

    def invoke(*options, data=folders / "data", out=tmp_path / "out", fails=False):
        quick = ["--sweep", "none", "--schedule", 2, "--samples", 4, "--batch-size", 2, "--steps", 1]
        plain_metrics.clear()
        result = run("eval", folders / "flux", data, *quick, "--out", out, *options, fails=fails)
        if fails:
            return result.stderr
        results = json.loads((out / "results.json").read_text())
        return results | {"rows": [row | {"seconds": 0} for row in results["rows"]]}

    return invoke


def test_eval_does_not_depend_on_the_order_of_the_data_or_on_repeated_rows(folders, evaluate, tmp_path):
    data = shutil.copytree(folders / "data", tmp_path / "data")
    rows = [f"{path.name},{path.with_suffix('.txt').read_text()}\n" for path in sorted(data.glob("*.png"))]
    (data / "metadata.csv").write_text("file_name,text\n" + "".join(5 * row for row in reversed(rows)))
    (expected,), (actual,) = evaluate()["rows"], evaluate(data=data, out=tmp_path / "other")["rows"]
    assert actual == pytest.approx(expected, abs=1e-9)


def test_eval_measures_again_what_is_damaged_or_was_measured_by_other_weights(evaluate, tmp_path, monkeypatch):
    expected = evaluate()
    parts = sorted((tmp_path / "out/parts").iterdir())
    for part, damage in zip(parts, (lambda _: b"", lambda c: c[:-3], lambda c: c[:-4] + b"????"), strict=False):
        part.write_bytes(damage(part.read_bytes()))
    assert evaluate() == expected

    model = torch.nn.Linear(3, 1, bias=False)
    metric = Metric(lambda *batch: model(colours(*batch))[:, 0], models=(model,))
    monkeypatch.setitem(LOADERS, "clip", lambda *_: metric)
    before = evaluate()["rows"][0]["clip"]
    model.weight.data *= 2
    assert evaluate()["rows"][0]["clip"] == pytest.approx(2 * before)


def test_eval_replaces_only_its_own_files_and_leaves_none_stale(folders, evaluate, tmp_path, plain_metrics):
    data = shutil.copytree(folders / "data", tmp_path / "data")
    evaluate(data=data, out=data)
    assert (data / "trade-off.png").exists()
    evaluate("--metrics", "clip", data=data, out=data)
    assert not (data / "trade-off.png").exists()
    (data / "results.md").write_text("my notes")
    assert "results.md is in the way" in evaluate("--seed", 9, data=data, out=data, fails=True)
    assert ((data / "results.md").read_text(), plain_metrics) == ("my notes", [])


def test_eval_runs_a_schedule_under_its_own_negative_prompt_or_says_so(evaluate, tmp_path, monkeypatch):
    saved = {name: fg.Constant(2) for name in ("blue", "red")}
    for negative, schedule in saved.items():
        object.__setattr__(schedule, "provenance", Provenance(negative_prompt=negative))
    monkeypatch.setattr("fastguide.schedules.notation.load_schedule", saved.get)
    both = ["--schedule", "blue", "--schedule", "red"]
    assert "different negative prompts" in evaluate(*both, fails=True)
    paper, own, forced = evaluate(), evaluate(*both[:2]), evaluate(*both, "--negative-prompt", "blue")
    assert (paper["negative_prompt"], own["negative_prompt"], own["remarks"]) == (PAPER_NEGATIVE, "blue", [])
    assert paper["rows"][0]["clip"] != own["rows"][1]["clip"] == forced["rows"][2]["clip"]
    assert "negative prompt 'red', and is run under 'blue'" in (tmp_path / "out/results.md").read_text()


def test_the_first_process_does_what_another_has_not_and_waits_for_none(evaluate, tmp_path, monkeypatch):
    expected = evaluate()
    monkeypatch.setattr(processes, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(processes, "join", lambda device: device)
    monkeypatch.setattr(processes, "count", lambda: 2)  # with no process group, any collective would fail
    monkeypatch.setattr(processes, "rank", lambda: 0)
    assert evaluate(out=tmp_path / "alone") == expected


def test_score_resamples_by_image(run, tmp_path, plain_metrics):
    reds = [3, 50, 60, 120, 200, 255]
    for name, copies in {"captions": 1, "copies": 5}.items():
        (tmp_path / name).mkdir()
        rows = [(f"{red}-{i % copies}.png", red, f"wording {i}") for red in reds for i in range(5)]
        for file, red, _ in rows:
            Image.new("RGB", (2, 2), (red, 0, 0)).save(tmp_path / name / file)
        (tmp_path / name / "metadata.csv").write_text("image,text\n" + "".join(f"{a},{b}\n" for a, _, b in rows))
        _, value, _, margin, _ = run("score", tmp_path / name).stdout.split()
        assert float(value) == pytest.approx(sum(reds) / 6 / 255, abs=1e-4)
        assert float(margin) == pytest.approx(stats.t.ppf(0.975, 5) * stats.sem(reds) / 255, abs=1e-4)


def test_score_reads_a_named_encoding_and_a_reference_without_captions(run, tmp_path, plain_metrics):
    for name, shift in {"samples": 0, "photos": 51}.items():
        (tmp_path / name).mkdir()
        for red in (0, 40, 90, 200):
            Image.new("RGB", (2, 2), (red + shift, 0, 0)).save(tmp_path / name / f"{red}.png")
    distance = run("score", tmp_path / "samples", "--metrics", "dinov2", "--reference", tmp_path / "photos", "--json")
    assert json.loads(distance.stdout) == {"dinov2": pytest.approx(0.2**2, abs=1e-6)}
    for path in (tmp_path / "samples").glob("*.png"):
        path.with_suffix(".txt").write_text("赤い猫", "shift_jis")
    assert "0.txt, line 1" in run("score", tmp_path / "samples", fails=True).stderr
    assert "not one of Python's" in run("score", tmp_path / "samples", "--encoding", "hex", fails=True).stderr
    scored = run("score", tmp_path / "samples", "--encoding", "shift_jis", "--json")
    assert math.isclose(json.loads(scored.stdout)["clip"], 330 / 4 / 255, abs_tol=1e-6)


def test_missing_weights_fail_before_sampling(folders, run, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.DiffusionPipeline.from_pretrained", lambda *_, **__: pytest.fail("it was loaded"))
    options = ["--metrics", "aesthetic", "--aesthetic", tmp_path, "--out", tmp_path / "out"]
    assert "--aesthetic" in run("eval", folders / "sd3", folders / "data", *options, fails=True).stderr


def test_score_equals_a_plain_open_clip_loop(folders, run, tmp_path):
    import open_clip

    from tests import tiny

    data = tiny.write_dataset(tmp_path, 5)
    model, preprocess = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
    with torch.no_grad():
        images = model.encode_image(torch.stack([preprocess(Image.open(p)) for p in sorted(data.glob("*.png"))]), True)
        texts = model.encode_text(open_clip.tokenize([p.read_text() for p in sorted(data.glob("*.txt"))]), True)
    printed = run("score", data, "--metrics", "clip", "--batch-size", 2, "--json").stdout
    assert json.loads(printed) == {"clip": pytest.approx(float((images * texts).sum(1).mean()), abs=1e-5)}
    assert "--reference" in run("score", data, "--metrics", "fid", fails=True).stderr


def test_eval_under_a_plan_keeps_its_scores_apart(folders, run, tmp_path, plain_metrics):
    run("calibrate", folders / "sd3", "--steps", 4, "--batch-size", 8, "--out", tmp_path / "plan")
    arguments = ["eval", folders / "sd3", folders / "data", "--samples", 4, "--steps", 4, "--out", tmp_path / "out"]
    for options, passes in [
        ((), 8),
        (("--plan", tmp_path / "plan"), 4),
        (("--plan", tmp_path / "plan", "--speed", 1), 8),
    ]:
        run(*arguments, "--sweep", "none", "--schedule", 6, *options)
        assert [row["passes"] for row in json.loads((tmp_path / "out/results.json").read_text())["rows"]] == [passes]
