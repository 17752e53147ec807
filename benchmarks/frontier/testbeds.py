"""The testbeds. Each has `learn(objective=, seed=, ...)` and `assess(schedule, steps=, ...)`."""

import safetensors.torch
import torch

from benchmarks.frontier.conv_flow import ConvFlow
from benchmarks.frontier.text_to_image import Garments, Scenes
from benchmarks.measure import DEVICE
from examples.fashion_pipeline import DEBIAN_FOLDER, load_fashion
from fastguide.demo.models import MlpFlow, plain_classifier, residual_classifier
from fastguide.demo.testbed import Testbed, load_digits
from fastguide.runtime.files import write_atomically

# A backbone, and the steps that it and the classifiers train for.
CLASS_CONDITIONAL = {
    "digits": (MlpFlow, 1500, 300),
    "fashion-mlp": (MlpFlow, 5000, 1000),
    "fashion-conv": (ConvFlow, 2000, 1000),
}
PIPELINES = {"scenes": Scenes, "text-to-image": Garments}
NAMES = [*CLASS_CONDITIONAL, *PIPELINES]


def load_testbed(name, folder):
    """Trains the testbed, or reads it from `folder`."""
    torch.manual_seed(0)
    if name in PIPELINES:
        return PIPELINES[name](folder / name)
    device, (backbone, *steps) = torch.device(DEVICE), CLASS_CONDITIONAL[name]
    data, held_out = load_digits(device) if name == "digits" else load_fashion(DEBIAN_FOLDER, device)
    shape, path = tuple(data.pixels.shape[1:]), folder / f"{name}.safetensors"
    if not path.exists():
        built = Testbed.build(data, held_out, backbone(shape, 10), *steps)
        write_atomically(
            path, safetensors.torch.save(torch.nn.ModuleList([built.flow, built.reward, built.judge]).state_dict())
        )
    models = torch.nn.ModuleList(make(shape, 10) for make in (backbone, plain_classifier, residual_classifier))
    models.load_state_dict(safetensors.torch.load_file(path))
    return Testbed(data, held_out, *models.to(device).eval().requires_grad_(False))
