import json

import pytest
import torch
from torch import nn

import fastguide as fg
from fastguide.schedules import Provenance
from fastguide_kernels.reference import network
from tests.reference import assert_latent, latents, random_schedule, step64

FIXED = {
    fg.Constant(2.5): [2.5, 2.5, 2.5, 2.5, 2.5],
    fg.Interval(4, 0.1, 0.7): [0, 4, 4, 4, 0],
    fg.ClampLinear(3, 1): [1, 1, 3, 4.2, 4.8],
}


@pytest.mark.parametrize("schedule", FIXED)
def test_fixed_weights_in_both_conventions(schedule):
    x, cond, uncond = latents((5, 20))
    s, sigma = [0.0, 0.1, 0.5, 0.7, 0.8], [1.0, 0.9, 0.5, 0.3, 0.2]
    expected = step64(x, cond, uncond, FIXED[schedule], s, 1.0)
    assert_latent(fg.guided_euler_step(x, cond, uncond, omega=schedule, s=torch.tensor(s), t=1), expected)
    assert_latent(
        fg.guided_euler_step(x, -cond, -uncond, omega=schedule, sigma=torch.tensor(sigma), sigma_next=0), expected
    )
    assert [schedule.weight(1 - value) for value in sigma] == pytest.approx(FIXED[schedule])


@pytest.mark.parametrize(
    "make", [lambda: fg.Interval(1, 0.8, 0.2), lambda: fg.Interval(1, 100, 900), lambda: fg.Constant(float("nan"))]
)
def test_bad_fixed_schedules(make):
    with pytest.raises(ValueError, match=r"start <= stop|omega must be finite"):
        make()


def test_a_new_network_is_the_constant_one():
    torch.testing.assert_close(fg.LearnedSchedule(7)(torch.randn(3, 5), torch.randn(3, 7), 100), torch.ones(3))


def test_the_network_is_appendix_c_in_stock_layers():
    schedule, embedding = random_schedule().cpu(), torch.randn(1, 12)
    w = schedule.tensors()

    def dense(name):
        linear, norm = nn.Linear(*w[f"{name}.weight"].shape[::-1]), nn.LayerNorm(len(w[f"{name}.bias"]))
        linear.load_state_dict({"weight": w[f"{name}.weight"], "bias": w[f"{name}.bias"]})
        norm.load_state_dict({"weight": w[f"{name}.gain"], "bias": w[f"{name}.shift"]})
        return nn.Sequential(linear, norm)

    silu, stats = nn.SiLU(), torch.tensor([[0.3, -1.0, 0.2, 0.75, 0.125]])
    stats[:, 3:].log_()
    branches = {"time": network.fourier(torch.tensor([[0.25, 0.375, 0.125]])), "text": embedding, "stats": stats}
    h = silu(dense("trunk")(torch.cat([silu(dense(name)(value)) for name, value in branches.items()], 1)))
    for block in ("block0", "block1"):
        h = silu(h + dense(f"{block}.outer")(silu(dense(f"{block}.inner")(h))))
    torch.testing.assert_close(schedule(stats, embedding, 1), nn.Softplus()(h @ w["head.weight"][0] + w["head.bias"]))


def test_the_weight_does_not_depend_on_resolution():
    schedule, embedding = random_schedule().cpu(), torch.randn(2, 12)
    small = [v.cpu() for v in latents((2, 4, 8, 8))]
    large = [v.repeat(1, 1, 3, 3) for v in small]
    omegas = [schedule(fg.geometric_stats(*v, s=0.2, t=0.3), embedding, v[0][0].numel()) for v in (small, large)]
    torch.testing.assert_close(*omegas)


def test_binding_another_width():
    with pytest.raises(ValueError, match=r"takes \[B, 7\]"):
        fg.LearnedSchedule(7).bind(torch.ones(2, 8))


@pytest.mark.parametrize("schedule", FIXED)
def test_fixed_round_trip(schedule, tmp_path):
    schedule.save(tmp_path / "new")
    assert fg.load_schedule(tmp_path / "new") == schedule


@pytest.fixture
def saved(tmp_path):
    schedule = random_schedule(sees_state=False).cpu()
    schedule.provenance = Provenance({"class": "Net"}, [4, 8, 8], "flou, déformé", {"seed": 3})
    schedule.save(tmp_path)
    return schedule


def test_learned_round_trip(saved, tmp_path):
    loaded = fg.load_schedule(str(tmp_path))
    assert torch.equal(loaded.weights, saved.weights)
    assert (loaded.provenance, loaded.architecture.sees_state) == (saved.provenance, False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["schedule.json", "schedule.safetensors"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade fastguide"),
        ({"format_version": None}, "did not write it"),
        ({"kind": "os.system"}, "its kind is"),
        ({"arguments": {"embedding_dim": 10**12}}, "embedding_dim must be"),
        ({"arguments": {"embedding_dim": 13}}, "not those of the network"),
        ({"arguments": []}, "cannot load"),
    ],
)
def test_bad_settings(change, message, saved, tmp_path):
    path = tmp_path / "schedule.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        fg.load_schedule(tmp_path)


@pytest.mark.parametrize("name", ["schedule.json", "schedule.safetensors"])
def test_truncated_files(name, saved, tmp_path):
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=name):
        fg.load_schedule(tmp_path)


def test_a_failed_save_keeps_the_old_schedule(saved, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        random_schedule(5).save(tmp_path)
    assert torch.equal(fg.load_schedule(tmp_path).weights, saved.weights)
    assert len(list(tmp_path.iterdir())) == 2
