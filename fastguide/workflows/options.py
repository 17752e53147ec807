"""The settings of the pipeline commands, declared once and without torch."""

from dataclasses import dataclass
from typing import Any

from fastguide.pretrained import DEFAULT_CLIP, DEFAULT_DINOV2
from fastguide.runtime.declared import Checked, setting

PAPER_NEGATIVE = "blurred, blurry, disfigured, ugly, tiling, poorly drawn"

# Decoding with a gradient takes about 3.3 GiB an image at 512x512, so four fit a 24 GB card beside a 1B backbone.
REWARD_BATCH_AT_512, LARGEST_REWARD_BATCH = 4, 32
# The training settings whose defaults come from the pipeline.
FITTED = {
    "shift": "the pipeline's",
    "reward_batch_size": f"{REWARD_BATCH_AT_512} at 512x512, and up to {LARGEST_REWARD_BATCH} for smaller images",
}
# Where rollout's defaults on a pipeline differ from `fg.train`'s. The sizes keep a command within 400,000 model passes.
# By the activations alone, a schedule stops short of the guidance that independent judges find closest to the data.
PIPELINE_ROLLOUT: dict[str, Any] = {"batch_size": 32, "sampling_steps": 12, "least_eta": 0.07}
NAMED_REWARDS = ("captions", "clip", "none")


@dataclass(frozen=True)
class BackboneOptions(Checked):
    """How a pipeline is run."""

    resolution: int = setting(0, "Side of the images; 0 is the model's own, and at most 512 in training.", high=8192)
    max_sequence_length: int = setting(0, "Prompt tokens; 0 is the pipeline's default.", high=4096)
    offload: str = setting(
        "auto",
        "What takes turns on the GPU; auto is the fastest that fits.",
        choices=("auto", "none", "models", "layers"),
    )


@dataclass(frozen=True)
class ModelOptions(BackboneOptions):
    """How a pipeline is loaded and run."""

    dtype: str = setting(
        "auto",
        "auto is bfloat16 on a GPU, and float32 on a CPU and for Sana's transformer.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    lora: str = setting("", "A LoRA to add: a .safetensors file, its folder, or hf://owner/name.")
    lora_scale: float = setting(1.0, "The LoRA's strength.", low=-100, high=100)


@dataclass(frozen=True)
class TrainOptions(Checked):
    negative_prompt: str = setting(PAPER_NEGATIVE, "What guidance moves away from.")
    reward: str = setting(
        "auto",
        "captions (a head fitted on your pairs), clip, none, or your own as module:function or file.py:function. "
        "auto is captions for rollout, and clip for the paper's objectives.",
    )
    clip: str = setting(DEFAULT_CLIP, "The open_clip model, as ARCHITECTURE:TAG or ARCHITECTURE:FILE.")
    features: str = setting(
        "auto",
        "Where rollout measures the distance to the data; auto is the backbone's activations.",
        choices=("auto", "backbone", "clip", "latents"),
    )
    judge: str = setting(DEFAULT_DINOV2, "The DINOv2 that judges the result: a Hub id, a folder, or none.")
    held_out: int = setting(256, "Images to hold out: at most a fifth, and 0 for none.")
    max_samples: int = setting(0, "The most samples to encode and train on; 0 is as many as the run draws.")
    cache: str = setting("~/.cache/fastguide", "Folder for encoded images and prompts.")
