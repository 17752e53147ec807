"""The node pack as a product: its installation, its metadata, its tooltips and its examples."""

import ast
import json
import subprocess
import sys
import tomllib

import pytest

from tests.comfyui.real import PACK
from tests.comfyui.workflows import fields, host, ksampler

EXAMPLES = sorted(PACK.glob("example_workflows/*.json"))
OURS = ("FastguideSpeed", "FastguideGuidance")
# All that the pack may import besides the standard library. Every ComfyUI has them.
IN_COMFYUI = {"torch", "numpy", "safetensors", "filelock", "comfy", "folder_paths"}


def install(path):
    """Without site-packages or the environment, as the portable build's Python runs."""
    return subprocess.run([sys.executable, "-I", "-S", PACK / "install.py", path], capture_output=True, text=True)


def declared(kind):
    inputs = host().nodes[kind].INPUT_TYPES()
    return inputs["required"] | inputs.get("optional", {})


def as_queued(graph):
    """A saved workflow's nodes that have a model among their inputs, and their sources, as a browser queues them."""
    sources = {link: [str(node), slot] for link, node, slot, *_ in graph["links"]}
    queued = {}
    for node in graph["nodes"]:
        inputs = {each["name"]: sources[each["link"]] for each in node["inputs"] if each["link"] is not None}
        if "model" in inputs:
            values = [value for value in node["widgets_values"] if value not in ("randomize", "fixed")]
            inputs |= dict(zip([name for name in declared(node["type"]) if name not in inputs], values, strict=False))
        queued[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return queued


def test_the_installed_pack_runs_by_itself_on_what_comfyui_has(tmp_path):
    (home := tmp_path / "portable build é/ComfyUI/custom_nodes").mkdir(parents=True)
    assert install(home.parent).returncode == 0
    (stale := home / "comfyui-fastguide/stale.py").touch()
    assert install(home.parents[1]).returncode == 0
    assert (list(home.iterdir()), stale.exists()) == ([stale.parent], False)
    code = f"""
import builtins, pathlib, sys
sys.path.insert(0, {str(PACK.parent)!r})
pack, plain = pathlib.Path(sys.argv[1]), builtins.__import__

def guarded(name, scope=None, *others, **named):
    ours = str((scope or {{}}).get("__file__")).startswith(str(pack))
    allowed = {{*sys.stdlib_module_names, *{IN_COMFYUI}, "fastguide", "fastguide_kernels", "nodes"}}
    if ours and name.partition(".")[0] not in allowed:
        raise ModuleNotFoundError(name)
    return plain(name, scope, *others, **named)

builtins.__import__ = guarded
sys.modules.update(numba=None, triton=None)
from tests.comfyui import standin, workflows
standin.PACK, workflows.CHECKOUT = pack, None
(comfy := workflows.host()).folder_paths.models_dir = pack.parent
assert workflows.ksampler(workflows.learned(comfy("FastguideGuidance", model=workflows.fields()))).passes <= 20
assert all(pathlib.Path(sys.modules[name].__file__).is_relative_to(pack) for name in ("fastguide", "fastguide_kernels"))
"""
    subprocess.run([sys.executable, "-I", "-c", code, stale.parent.resolve()], check=True)


def test_the_installer_refuses_another_folder_and_keeps_what_is_not_its_own(tmp_path):
    assert "is not ComfyUI's folder" in install(tmp_path).stderr
    (own := tmp_path / "custom_nodes/comfyui-fastguide/mine").mkdir(parents=True)
    assert "move it away" in install(tmp_path).stderr
    assert own.exists()


def test_the_registrys_metadata_agrees_with_the_librarys_and_asks_pip_for_nothing():
    pack, library = (tomllib.loads((each / "pyproject.toml").read_text("utf-8")) for each in (PACK, PACK.parent))
    assert all(pack["project"][key] == library["project"][key] for key in ("version", "requires-python"))
    assert (pack["project"]["dependencies"], bool(pack["tool"]["comfy"]["PublisherId"])) == ([], True)


def test_all_that_is_installed_parses_on_comfyuis_oldest_python():
    for path in (path for name in ("comfyui", "fastguide", "kernels") for path in (PACK.parent / name).rglob("*.py")):
        ast.parse(path.read_text("utf-8"), path, feature_version=(3, 12))


@pytest.mark.parametrize("kind", OURS)
def test_every_input_has_a_tooltip_and_the_default_of_the_function(comfy, kind):
    assert all(options["tooltip"] for _, options in declared(kind).values())
    defaults = {name: options["default"] for name, (_, options) in declared(kind).items() if name != "model"}
    assert tuple(defaults.values()) == comfy.nodes[kind].patch.__defaults__[:-1]
    assert ksampler(comfy(kind, model=fields(), **defaults), steps=4).latents.isfinite().all()


def test_the_examples_give_our_nodes_all_their_inputs(comfy):
    used = []
    for path in EXAMPLES:
        for node in json.loads(path.read_text("utf-8"))["nodes"]:
            if (kind := node["type"]) in OURS:
                comfy(kind, model=fields(), **dict(zip(list(declared(kind))[1:], node["widgets_values"], strict=True)))
                used.append((path.stem, kind))
    assert {("image", OURS[0]), ("image", OURS[1]), ("video", OURS[0])} == set(used)
