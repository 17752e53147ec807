"""Fitting a pipeline's models into a device's memory."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from accelerate.utils.memory import clear_device_cache
from diffusers.hooks.group_offloading import _is_group_offload_enabled
from torch import nn

log = logging.getLogger(__name__)

GIB = 1 << 30
CPU = torch.device("cpu")


def free_memory(device: torch.device) -> float:
    """In bytes. Where the device shares the host's memory, as MPS does, offloading would free none."""
    if device.type not in ("cuda", "xpu"):
        return math.inf
    clear_device_cache()
    return torch.accelerator.get_memory_info(device)[0]


def _weight(models: Iterable[nn.Module]) -> int:
    return sum(tensor.nbytes for model in models for tensor in (*model.parameters(), *model.buffers()))


def is_offloaded(model: nn.Module) -> bool:
    """Then hooks of the user's bring it to the device when it is called."""
    return any(hasattr(layer, "_hf_hook") for layer in model.modules()) or _is_group_offload_enabled(model)


def models_of(pipe: Any, *prefixes: str) -> list[Any]:
    """The pipeline's models whose names start with one of `prefixes`."""
    return [part for name, part in pipe.components.items() if name.startswith(prefixes) and isinstance(part, nn.Module)]


def place_for_calls(pipe: Any, device: torch.device, offload: str, working_memory: float) -> None:
    """Readies a pipeline for its own calls, in the fastest way that leaves `working_memory` bytes for activations."""
    models, room = models_of(pipe, ""), free_memory(device) - working_memory
    if offload == "auto":
        weights = [_weight([model]) for model in models]
        offload = "none" if sum(weights) <= room else "models" if max(weights) <= room else "layers"
        if offload != "none":
            log.warning("the pipeline does not fit on %s at once, so its %s take turns there", device, offload)
    if offload == "none":
        pipe.to(device)
    elif offload == "models":
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.enable_sequential_cpu_offload(device=device)


@contextlib.contextmanager
def taking_a_turn(pipe: Any, role: str, device: torch.device, offload: str, working_memory: float) -> Iterator[None]:
    """In the block the VAE and the models named `role` run on `device`, and the rest wait in the host's memory.

    What does not fit beside `working_memory` bytes is brought over layer by layer. Afterwards all is where it was.
    """
    active = models_of(pipe, role)
    with contextlib.ExitStack() as undo:

        def move(model: Any, to: torch.device) -> None:
            if not is_offloaded(model) and model.device != torch.empty(0, device=to).device:
                undo.callback(model.to, model.device)
                model.to(to)

        for model in models_of(pipe, "text_encoder", "transformer"):
            # Some quantised models cannot leave the device that they were loaded on.
            if model not in active and offload != "none" and not getattr(model, "is_quantized", False):
                move(model, CPU)
        move(pipe.vae, device)
        waiting = [model for model in active if model.device == CPU and not is_offloaded(model)]
        if offload == "auto" and waiting and _weight(waiting) > free_memory(device) - working_memory:
            log.warning("the %s does not fit on %s, so its layers take turns there", role.replace("_", " "), device)
            offload = "layers"
        for model in active:
            if offload == "layers" and model in waiting:
                undo.callback(model.to, CPU)  # the buffers that no state holds
                # Removing the hooks makes new parameters, which would untie shared ones and orphan an optimiser's.
                undo.callback(model.load_state_dict, model.state_dict(keep_vars=True), assign=True)
                undo.callback(remove_hook_from_module, model, recurse=True)
                cpu_offload(model, device)
            else:
                move(model, device)
        yield


@contextlib.contextmanager
def frozen(pipe: Any) -> Iterator[None]:
    """In the block no model takes gradients or drops out. Afterwards each layer and weight is as its owner had it."""
    models = nn.ModuleList(models_of(pipe, ""))
    modes = [(layer, layer.training) for layer in models.modules()]
    trainable = {name for name, weight in models.named_parameters() if weight.requires_grad}
    models.eval().requires_grad_(False)
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training
        for name, weight in models.named_parameters():  # by name, since offloading replaces the objects
            weight.requires_grad_(name in trainable)
