"""From a command's MODEL argument to a diffusers pipeline in the host's memory."""

import sys
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline

from fastguide.families import FAMILIES, Family, text_to_image_family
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


def load_pipeline(model: str, device: torch.device, options: ModelOptions, any_family: bool = False) -> Any:
    """Loads a folder or a Hub id for use on `device`. A family that we do not know is refused from its index alone."""
    lora = _lora_file(options.lora) if options.lora else None
    name = _folder_or_repository(model)
    with hub.explained(name):
        try:
            index = DiffusionPipeline.load_config(name)
        except (OSError, ValueError) as error:
            raise FileNotFoundError(f"{model} is neither a pipeline's folder nor one that the Hub serves") from error
        kind = str(index.get("_class_name"))
        family = FAMILIES.get(kind) if any_family else text_to_image_family(kind)
        absent = {part: None for part, entry in index.items() if entry == [None, None]}
        exact = {part: torch.float32 for part, entry in index.items() if entry in FLOAT32_ONLY}
        pipe = DiffusionPipeline.from_pretrained(name, dtype=dtypes(family, device, options.dtype) | exact, **absent)
    if lora:
        _add_lora(pipe, lora, options.lora_scale)
    pipe.set_progress_bar_config(disable=True)
    return pipe
