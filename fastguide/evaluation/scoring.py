"""Scoring a stream of captioned images."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from PIL.Image import Image
from tqdm.auto import tqdm

from fastguide.data.sources import in_batches, read_images
from fastguide.evaluation.estimates import Estimate, Sums, frechet_estimate, mean_estimate
from fastguide.evaluation.metrics import Metric


def accumulate(pairs: Iterable[tuple[Image, str]], metrics: Mapping[str, Metric], batch_size: int) -> dict[str, Sums]:
    sums = {name: Sums() for name in metrics}
    for batch in in_batches(pairs, batch_size) if metrics else ():
        images, captions = zip(*batch, strict=True)
        for name, metric in metrics.items():
            sums[name].add(metric.measure(images, captions))
    return sums


def distances_only(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    return {name: metric for name, metric in metrics.items() if metric.frechet}


def estimates(sums: Mapping[str, Sums], real: Mapping[str, Sums]) -> dict[str, Estimate]:
    """`real` holds the sums of the real images, for the metrics that are distances."""
    return {
        name: frechet_estimate(ours, real[name]) if name in real else mean_estimate(ours) for name, ours in sums.items()
    }


def score(
    data: Path, count: int, reference: Path | None, metrics: Mapping[str, Metric], batch_size: int
) -> dict[str, Estimate]:
    real = accumulate(read_images(reference), distances_only(metrics), batch_size) if reference else {}
    return estimates(accumulate(tqdm(read_images(data), "scoring", count, mininterval=1), metrics, batch_size), real)
