"""From a command's MODEL argument to a diffusers pipeline in the host's memory."""

import contextlib
import inspect
import sys
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from accelerate import init_empty_weights

from fastguide.families import FAMILIES, Family
from fastguide.runtime import hub
from fastguide.runtime.extras import require
from fastguide.workflows.options import ModelOptions

FLOAT32_ONLY = [["diffusers", "AutoencoderKLWan"]]  # as its makers' own examples load it


def _folder_or_repository(model: str) -> str:
    """A bare `owner/name` is the Hub's, as everywhere in diffusers, unless `owner` is a folder here."""
    if model.startswith(hub.PREFIX):
        return model.removeprefix(hub.PREFIX)
    if hub.could_be_repository(model) and not Path(model).parent.exists():
        print(f"{model} is not a folder here, so it is loaded from the Hub.", file=sys.stderr)
    elif not (hub.locate(model, ()) / "model_index.json").is_file():
        raise FileNotFoundError(f"{model} is not a diffusers pipeline's folder: it has no model_index.json")
    return model


class Stored(NamedTuple):
    """A pipeline's folder or repository, of which only the index has been read."""

    name: str
    config: dict[str, Any]  # its model_index.json

    @property
    def class_name(self) -> str:
        return str(self.config.get("_class_name"))


def find_model(model: str) -> Stored:
    name = _folder_or_repository(model)
    with hub.explained(name):
        try:
            return Stored(name, diffusers.DiffusionPipeline.load_config(name))
        except (OSError, ValueError) as error:
            raise FileNotFoundError(f"{model} is neither a pipeline's folder nor one that the Hub serves") from error


def _without_weights(stored: Stored, part: str) -> Any:
    """A model or a scheduler of diffusers from its config, None for any other component, or a plain setting."""
    match stored.config[part]:
        case ["diffusers", str(name)]:
            kind = getattr(diffusers, name)
            return kind.from_config(kind.load_config(stored.name, subfolder=part))
        case [str() | None, str() | None]:
            return None
        case setting:
            return setting


def outline(stored: Stored, options: ModelOptions) -> Any | None:
    """The pipeline with empty models and no text encoders, on which to try all that its configs decide.

    It is None for a pipeline that cannot be built so, and under a LoRA, which may widen a model's input. Whatever is
    tried on it must therefore be tried on the real one too.
    """
    if options.lora:
        return None
    with contextlib.ExitStack() as undo, contextlib.suppress(Exception), init_empty_weights():
        undo.callback(diffusers.logging.set_verbosity, diffusers.logging.get_verbosity())
        diffusers.logging.set_verbosity_error()  # or it warns of each part that is missing
        kind = getattr(diffusers, stored.class_name)
        parts = inspect.signature(kind).parameters.keys() & stored.config.keys()
        return kind(**{part: _without_weights(stored, part) for part in parts})
    return None


def dtypes(family: Family | None, device: torch.device, dtype: str) -> dict[str, torch.dtype]:
    """For each component, with "default" for those that are not named."""
    chosen = getattr(torch, dtype) if dtype != "auto" else torch.float32 if device.type == "cpu" else torch.bfloat16
    if family is None or not family.mixed_precision:
        return {"default": chosen}
    # Sana's text encoder and VAE overflow in float16. Some of its transformers need float16 and others bfloat16, and
    # their files do not say which, so only float32 is right for all.
    others = torch.bfloat16 if chosen is torch.float16 else chosen
    return {"default": others, "transformer": torch.float32 if dtype == "auto" else chosen}


def _lora_file(source: str) -> Path:
    require("lora")
    path = hub.locate(source, ["*.safetensors"])
    found = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    if len(found) != 1 or found[0].suffix != ".safetensors":
        names = ", ".join(map(str, found)) or "nothing of that kind"
        raise ValueError(f"--lora takes one .safetensors file, or a folder that holds one, and found {names}")
    return found[0]


def _add_lora(pipe: Any, file: Path, scale: float) -> None:
    try:
        pipe.load_lora_weights(str(file.parent), weight_name=file.name, adapter_name="lora", use_safetensors=True)
        if not any(pipe.get_list_adapters().values()):  # for which diffusers only warns
            raise ValueError("none of its layers is the model's")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each of the formats that diffusers converts fails in its own way
        raise ValueError(f"{file} is not a LoRA for this {type(pipe).__name__}: {str(error)[:200]}") from error
    pipe.set_adapters("lora", scale)


def load_pipeline(model: str | Stored, device: torch.device, options: ModelOptions) -> Any:
    """Loads a folder or a Hub id for use on `device`."""
    lora = _lora_file(options.lora) if options.lora else None
    name, index = stored = find_model(model) if isinstance(model, str) else model
    absent = {part: None for part, entry in index.items() if entry == [None, None]}
    exact = {part: torch.float32 for part, entry in index.items() if entry in FLOAT32_ONLY}
    chosen = dtypes(FAMILIES.get(stored.class_name), device, options.dtype) | exact
    with hub.explained(name):
        pipe = diffusers.DiffusionPipeline.from_pretrained(name, dtype=chosen, **absent)
    if lora:
        _add_lora(pipe, lora, options.lora_scale)
    pipe.set_progress_bar_config(disable=True)
    return pipe
