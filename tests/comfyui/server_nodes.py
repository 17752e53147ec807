"""A second node pack for the server's tests, whose loader stands in for those of checkpoints and text encoders."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.comfyui.networks import Fields, prompt
from tests.comfyui.real import patcher_of


def _node(function, outputs, **inputs):
    required = {"required": {name: (kind,) for name, kind in inputs.items()}}
    members = {"INPUT_TYPES": staticmethod(lambda: required), "RETURN_TYPES": outputs, "FUNCTION": "run"}
    return type("Node", (), members | {"run": staticmethod(function)})


def _model(kind):
    if kind == "fields":
        return patcher_of(Fields())
    from benchmarks.comfyui import models

    return getattr(models, kind)()


def _prompts(kind, label):
    if kind == "fields":
        return prompt(label), prompt(None)
    return ([[k * torch.eye(10)[label].view(1, 1, 10), {}]] for k in (1, 0))


def _load(kind, label, shape):
    return _model(kind), *_prompts(kind, label), {"samples": torch.zeros(*map(int, shape.split()))}


NODE_CLASS_MAPPINGS = {
    "Load": _node(
        _load, ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT"), kind="STRING", label="INT", shape="STRING"
    )
}
