"""The installed pack in a checkout's server, through queued workflows."""

import json

import pytest
import torch

from tests.comfyui.server import Server
from tests.comfyui.test_pack import EXAMPLES, as_queued
from tests.comfyui.workflows import distance, needs_checkout

pytestmark = needs_checkout
LOADED = ("positive", "negative", "latent_image")
SHAPES = {"fields": "1 4 64 64", "small": "2 1 14 14", "pretrained": "1 3 32 32"}


def workflow(kind="fields", seed=1, fast=True, **options):
    sampler = {"model": ["speed" if fast else "load", 0], "seed": seed, "steps": 16, "cfg": 3.0, "denoise": 1.0}
    sampler |= {"positive": ["load", 1], "negative": ["load", 2], "latent_image": ["load", 3]}
    nodes = {
        "load": ("Load", {"kind": kind, "label": seed, "shape": SHAPES[kind]}),
        "speed": ("FastguideSpeed", {"model": ["load", 0], "speed": 2.0, "max_error": 0.3}),
        "sample": ("KSampler", sampler | {"sampler_name": "euler", "scheduler": "simple"} | options),
        "save": ("SaveLatent", {"samples": ["sample", 0], "filename_prefix": "latents"}),
    }
    return {name: {"class_type": node, "inputs": inputs} for name, (node, inputs) in nodes.items()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("comfyui")).running() as running:
        yield running


@pytest.mark.parametrize(("kind", "cfg"), [("fields", 3.0), ("small", 3.0), ("pretrained", 1.0)])
def test_the_first_run_is_stock_and_the_next_is_fast_with_previews_and_a_report(server, kind, cfg):
    first, stock = (server.queue(workflow(kind, 0, fast, cfg=cfg)) for fast in (True, False))
    assert "learned from" in first.texts["speed"], first.outcome
    assert torch.equal(first.latents, stock.latents)
    result, stock = (server.queue(workflow(kind, 1, fast, cfg=cfg)) for fast in (True, False))
    assert "saved 50%. Estimated error" in result.texts["speed"]
    assert result.previews > 0
    assert distance(result, stock) < distance(server.queue(workflow(kind, 1, False, cfg=cfg, steps=8)), stock) / 5


def test_an_interrupted_run_teaches_nothing_and_a_plan_outlasts_a_restart(tmp_path):
    with (server := Server(tmp_path)).running():
        assert server.queue(workflow(steps=400), interrupt=True).outcome == "execution_interrupted"
        assert not list(tmp_path.glob("models/fastguide/**/plan.json"))
        server.queue(workflow(seed=0))
        before = server.queue(workflow())
    with server.running():
        after = server.queue(workflow())
        (chosen := workflow())["speed"]["inputs"]["plan"] = next(tmp_path.glob("models/fastguide/plans/*")).name
        assert torch.equal(server.queue(chosen).latents, before.latents)
    assert "saved 50%" in after.texts["speed"]
    assert torch.equal(after.latents, before.latents)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_from_its_model_to_its_sampler(server, path):
    """Its checkpoint, text encoder and VAE cannot be downloaded for a test."""
    nodes = as_queued(json.loads(path.read_text("utf-8")))
    (sampler,) = (name for name, node in nodes.items() if node["class_type"] == "KSampler")
    queued, name = workflow(), sampler
    queued["load"]["inputs"]["shape"] = "1 4 3 16 16" if "video" in path.stem else "1 4 16 16"
    queued["save"]["inputs"]["samples"] = [sampler, 0]
    nodes[sampler]["inputs"] |= {k: v for k, v in queued.pop("sample")["inputs"].items() if k in LOADED}
    while "model" in nodes[source := nodes[name]["inputs"]["model"][0]]["inputs"]:
        name = source
    nodes[name]["inputs"]["model"] = ["load", 0]
    queued |= {name: node for name, node in nodes.items() if "model" in node["inputs"]}
    assert server.queue(queued).outcome == "execution_success"
    nodes[sampler]["inputs"]["seed"] += 1
    assert "Estimated error" in " ".join(server.queue(queued).texts.values())
