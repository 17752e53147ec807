"""The metrics, on the paper's scales. Each turns pictures into scores, or into features for a distance."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

from fastguide.data.images import as_bytes
from fastguide.evaluation.catalogue import METRICS
from fastguide.pretrained.weights import loading, weights_file

Measure = Callable[[Sequence[Image], Sequence[str]], Tensor]


class Metric(NamedTuple):
    measure: Measure  # [B] scores, or [B, D] features
    frechet: bool = False
    models: tuple[Any, ...] = ()  # all that decides the result, for `fingerprint`


def _cosine(name: str, device: torch.device, **preprocessing: object) -> Metric:
    from fastguide.pretrained.clip import Clip

    clip = Clip(name, device, **preprocessing)

    def measure(images: Sequence[Image], captions: Sequence[str]) -> Tensor:
        return (clip.embed_images(images) * clip.embed_captions(captions)).sum(1)

    return Metric(measure, models=clip.identity())


def clip(weights: Mapping[str, str], device: torch.device) -> Metric:
    return _cosine(weights["clip"], device)


def hpsv2(weights: Mapping[str, str], device: torch.device) -> Metric:
    """A fine-tuned CLIP that sees the whole picture: the longest side is resized, and the rest is padded with black."""
    architecture, _, source = weights["hpsv2"].partition(":")
    path = weights_file(source, "HPS_v2_compressed.pt", "--hpsv2")
    return _cosine(f"{architecture}:{path}", device, image_resize_mode="longest")


def aesthetic(weights: Mapping[str, str], device: torch.device) -> Metric:
    """LAION's predictor: five linear layers, with nothing between them, on a unit CLIP embedding."""
    from fastguide.pretrained.clip import Clip

    path = weights_file(weights["aesthetic"], "sac+logos+ava1-l14-linearMSE.pth", "--aesthetic")
    with loading(str(path)):
        head = torch.load(path, device, weights_only=True)
        layers = [nn.ParameterList([head[f"layers.{i}.weight"], head[f"layers.{i}.bias"]]) for i in (0, 2, 4, 6, 7)]
    encoder = Clip(weights["aesthetic_clip"], device)

    def measure(images: Sequence[Image], captions: Sequence[str]) -> Tensor:
        h = encoder.embed_images(images)
        for layer in layers:
            h = F.linear(h, *layer)
        return h[:, 0]

    return Metric(measure, models=(*layers, *encoder.identity()))


def pickscore(weights: Mapping[str, str], device: torch.device) -> Metric:
    """The cosine, without the model's logit scale."""
    from transformers import AutoProcessor, CLIPModel

    with loading(weights["pickscore"]):
        model = _frozen(CLIPModel, weights["pickscore"], device)
        own = Path(weights["pickscore"], "tokenizer_config.json").is_file()
        processor = AutoProcessor.from_pretrained(weights["pickscore" if own else "pickscore_processor"])

    def measure(images: Sequence[Image], captions: Sequence[str]) -> Tensor:
        inputs = processor(
            text=list(captions), images=list(images), padding=True, truncation=True, max_length=77, return_tensors="pt"
        )
        output = model(**inputs.to(device))
        return (output.image_embeds * output.text_embeds).sum(1)

    return Metric(measure, models=(model, processor.tokenizer, processor.image_processor))


def _frozen(kind: Any, source: str, device: torch.device) -> nn.Module:
    model, report = kind.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:  # which transformers would fill at random
        raise ValueError(f"it lacks {len(report['missing_keys'])} tensors")
    return model.to(device)


def load_dinov2(source: str, device: torch.device) -> tuple[Any, Any]:
    """The model and its image processor."""
    from transformers import AutoImageProcessor, Dinov2Model

    with loading(source):
        return _frozen(Dinov2Model, source, device), AutoImageProcessor.from_pretrained(source)


def dinov2(weights: Mapping[str, str], device: torch.device) -> Metric:
    model, processor = load_dinov2(weights["dinov2"], device)

    def measure(images: Sequence[Image], captions: Sequence[str]) -> Tensor:
        return model(**processor(list(images), return_tensors="pt").to(device)).pooler_output

    return Metric(measure, models=(model, processor))


def fid(weights: Mapping[str, str], device: torch.device) -> Metric:
    """Inception's pooled features, with the resizing of the original TensorFlow code."""
    from torchmetrics.image.fid import NoTrainInceptionV3

    path = (
        str(weights_file(weights["fid"], "weights-inception-2015-12-05-6726825d.pth", "--fid"))
        if weights["fid"]
        else None
    )
    with loading("FID's Inception"):
        if path:
            torch.load(path, weights_only=True)  # refuses a pickle that runs code, which torch-fidelity would not
        model = NoTrainInceptionV3("inception-v3-compat", ["2048"], path, antialias=False).to(device)

    def measure(images: Sequence[Image], captions: Sequence[str]) -> Tensor:
        same = len({image.size for image in images}) == 1
        return torch.cat(
            [model(as_bytes(group).to(device)) for group in ([images] if same else [[one] for one in images])]
        )

    return Metric(measure, models=(model,))


LOADERS = {loader.__name__: loader for loader in (fid, dinov2, clip, aesthetic, hpsv2, pickscore)}


def load_metrics(names: Sequence[str], weights: Mapping[str, str], device: torch.device) -> dict[str, Metric]:
    loaded = {name: LOADERS[name](weights, device) for name in names}
    return {name: Metric(torch.no_grad()(m.measure), METRICS[name].frechet, m.models) for name, m in loaded.items()}
