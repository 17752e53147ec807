"""The metrics' names, and where their weights come from. This module imports no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from fastguide.pretrained import DEFAULT_CLIP, DEFAULT_DINOV2
from fastguide.runtime.declared import Checked, setting


class Entry(NamedTuple):
    extra: str
    frechet: bool = False  # a distance to real images, where lower is better; the others are means of scores
    captions: bool = False  # whether it reads them


METRICS = {
    "fid": Entry("fid", frechet=True),
    "dinov2": Entry("transformers", frechet=True),
    "clip": Entry("clip", captions=True),
    "aesthetic": Entry("clip"),
    "hpsv2": Entry("clip", captions=True),
    "pickscore": Entry("transformers", captions=True),
}


@dataclass(frozen=True)
class MetricWeights(Checked):
    clip: str = setting(DEFAULT_CLIP, "open_clip model, as ARCHITECTURE:TAG or ARCHITECTURE:FILE.")
    fid: str = setting("", "File or folder of torch-fidelity's Inception; by default it downloads its own.")
    dinov2: str = setting(DEFAULT_DINOV2, "Hub id or folder.")
    aesthetic: str = setting("camenduru/improved-aesthetic-predictor", "Hub id, folder or file of LAION's head.")
    aesthetic_clip: str = setting("ViT-L-14-quickgelu:openai", "The CLIP that the head reads.")
    hpsv2: str = setting("ViT-H-14:xswu/HPSv2", "ARCHITECTURE, a colon, and a Hub id, folder or file.")
    pickscore: str = setting("yuvalkirstain/PickScore_v1", "Hub id or folder.")
    pickscore_processor: str = setting("laion/CLIP-ViT-H-14-laion2B-s32B-b79K", "Used unless that folder has its own.")


def parse_metrics(text: str) -> list[str]:
    names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not names or not set(names) <= METRICS.keys():
        raise ValueError(f"the metrics must be among {', '.join(METRICS)}, got {text!r}")
    return names


def extras_of(names: list[str]) -> list[str]:
    return ["data", "score", *(METRICS[name].extra for name in names)]
