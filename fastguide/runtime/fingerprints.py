"""Hashes of models, for keys that change whenever a result could."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def _plain(tensor: Any) -> Iterator[Tensor]:
    """A quantised weight can be a subclass that wraps several tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    elif isinstance(tensor, Tensor):
        yield tensor.as_subclass(Tensor)


def _weights(model: nn.Module) -> Iterator[Tensor]:
    state = model.state_dict()
    if any(getattr(tensor, "is_meta", False) for tensor in state.values()):  # offloaded layer by layer
        from accelerate.utils.modeling import get_state_dict_offloaded_model

        found = get_state_dict_offloaded_model(model)
        state = {name: found[name] for name in state}
    for tensor in state.values():
        yield from _plain(tensor)


def _adapters(model: nn.Module) -> list[Any]:
    """Which LoRAs are on, and how strongly, is in no weight."""
    layers = (layer for layer in model.modules() if hasattr(layer, "lora_A"))
    return [(layer.scaling, layer.active_adapters, layer.disable_adapters) for layer in layers]


def fingerprint(*parts: Any) -> str:
    """A hash of models' weights and settings, of tokenizers, and of plain values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, nn.Module):
            part = getattr(part, "_orig_mod", part)  # what torch.compile wrapped
            for tensor in _weights(part):
                digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            if adapters := _adapters(part):
                digest.update(repr(adapters).encode())
        if hasattr(part, "get_vocab"):
            part = sorted(part.get_vocab().items()), part.model_max_length, part.chat_template
        elif hasattr(part, "config"):
            config = part.config.to_dict() if hasattr(part.config, "to_dict") else part.config
            part = type(part).__name__, sorted((k, str(v)) for k, v in config.items() if k[0] != "_")
        digest.update(repr(part).encode())
    return digest.hexdigest()[:24]
