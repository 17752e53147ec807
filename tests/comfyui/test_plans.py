"""The plans of Fastguide Speed on disk."""

import shutil

import pytest
import torch

import fastguide as fg
from fastguide.hosts.comfyui import speed
from tests.comfyui.workflows import distance, fields, ksampler, learned, with_options


@pytest.fixture
def home(tmp_path):
    return tmp_path / "fastguide/plans"


def restart():
    """This is all that the nodes keep between runs. test_server.py restarts for real."""
    speed._loaded.clear()


def test_a_plan_outlasts_a_restart_and_deleting_it_makes_the_node_learn_anew(comfy, home):
    before = ksampler(fast := learned(fields()))
    restart()
    assert torch.equal(ksampler(fast).latents, before.latents)
    shutil.rmtree(home)
    assert [ksampler(fast).passes for _ in range(2)] == [60, 20]


def test_each_architecture_has_its_own_plan(comfy, home):
    for model in (fields(), fields(waves=7), fields(flow=False)):
        assert ksampler(comfy("FastguideSpeed", model=model)).passes == 60
    assert len(list(home.iterdir())) == 3


def test_a_saved_plan_is_listed_never_changes_and_is_refused_for_another_architecture(comfy, home, said):
    automatic = ksampler(learned(model := fields()))
    folder = next(home.iterdir()).rename(home / "automatic")
    name = "automatic (saved)"
    node, content = comfy.nodes["FastguideSpeed"], (folder / "plan.json").read_bytes()
    assert node.INPUT_TYPES()["optional"]["plan"][0] == ["automatic", name]
    chosen = comfy("FastguideSpeed", model=model, plan=name)
    assert torch.equal(ksampler(chosen).latents, automatic.latents)
    assert ksampler(chosen, sampler_name="euler_ancestral").passes == 40
    assert "runs as stock" in said()
    assert (list(home.iterdir()), (folder / "plan.json").read_bytes()) == ([folder], content)
    with pytest.raises(ValueError, match="another architecture"):
        ksampler(comfy("FastguideSpeed", model=fields(waves=7), plan=name))


def test_a_damaged_plan_is_learned_anew_unless_it_was_chosen(comfy, home, said):
    fast, stock = learned(model := fields()), ksampler(model)
    ((folder := next(home.iterdir())) / "plan.safetensors").write_bytes(b"cut short")
    restart()
    with pytest.raises(ValueError, match="truncated"):
        comfy("FastguideSpeed", model=model, plan=folder.name)
    assert distance(ksampler(fast), stock) == 0
    assert "learns anew" in said()
    assert fg.load_plan(folder).samples == 2


def test_a_models_folder_that_cannot_be_written_costs_no_picture(comfy, tmp_path, said):
    (tmp_path / "fastguide").write_text("a file in the way")
    fast = learned(fields())
    assert "lasts only until a restart" in said()
    assert ksampler(fast).passes == 20


def test_what_another_comfyui_saves_during_a_run_is_kept(comfy, home, tmp_path):
    fast = learned(fields(), steps=4)
    aside = (folder := next(home.iterdir())).rename(tmp_path / "aside")

    def save_meanwhile(arguments):
        shutil.copytree(aside, folder, dirs_exist_ok=True)
        return arguments["denoised"]

    ksampler(with_options(fast, sampler_post_cfg_function=[save_meanwhile]))
    assert [len(recording.course.times) for recording in fg.load_plan(folder).recordings] == [4, 20]
