"""The settings of the pipeline commands, declared once and without torch."""

from dataclasses import dataclass

from fastguide.pretrained import DEFAULT_CLIP
from fastguide.runtime.declared import Checked, setting

PAPER_NEGATIVE = "blurred, blurry, disfigured, ugly, tiling, poorly drawn"


@dataclass(frozen=True)
class ModelOptions(Checked):
    resolution: int = setting(0, "Side of the images; 0 is the model's own, and at most 512 in training.", high=8192)
    max_sequence_length: int = setting(0, "Prompt tokens; 0 is the pipeline's default.", high=4096)
    dtype: str = setting("auto", "auto is bfloat16 on a GPU.", choices=("auto", "float32", "bfloat16", "float16"))


@dataclass(frozen=True)
class TrainOptions(Checked):
    negative_prompt: str = setting(PAPER_NEGATIVE, "What guidance moves away from.")
    reward: str = setting("clip", "clip, none, or your own as module:function or file.py:function.")
    clip: str = setting(DEFAULT_CLIP, "The open_clip model, as ARCHITECTURE:TAG or ARCHITECTURE:FILE.")
    features: str = setting("clip", "Where the distance to the data is measured.", choices=("clip", "latents"))
    held_out: int = setting(256, "About how many samples to hold out: at most a fifth, and 0 for none.")
    cache: str = setting("~/.cache/fastguide", "Folder for encoded images and prompts.")
