"""Scoring a stream of captioned images."""

from collections.abc import Iterable, Mapping

from tqdm.auto import tqdm

from fastguide.data.selection import Pick, Selection
from fastguide.evaluation.estimates import Estimate, Sums, frechet_estimate, mean_estimate
from fastguide.evaluation.metrics import Metric


def number_images(picks: Iterable[Pick]) -> dict[bytes, int]:
    """The distinct images' numbers, by which they are resampled."""
    return {digest: number for number, digest in enumerate(sorted({pick.digest for pick in picks}))}


def accumulate(data: Selection, metrics: Mapping[str, Metric], batch_size: int, title: str) -> dict[str, Sums]:
    sums, numbers = {name: Sums() for name in metrics}, number_images(data.picks)
    with tqdm(desc=title, total=len(data), mininterval=1) as progress:
        for batch in data.batches(batch_size):
            for name, metric in metrics.items():
                values = metric.measure(list(batch.values()), [pick.caption for pick in batch])
                sums[name].add(values, [numbers[pick.digest] for pick in batch])
            progress.update(len(batch))
    return sums


def distances_only(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    return {name: metric for name, metric in metrics.items() if metric.frechet}


def estimates(sums: Mapping[str, Sums], real: Mapping[str, Sums]) -> dict[str, Estimate]:
    """`real` holds the sums of the real images, for the metrics that are distances."""
    return {
        name: frechet_estimate(ours, real[name]) if name in real else mean_estimate(ours) for name, ours in sums.items()
    }


def score(
    data: Selection, reference: Selection | None, metrics: Mapping[str, Metric], batch_size: int
) -> dict[str, Estimate]:
    real = accumulate(reference, distances_only(metrics), batch_size, "real images") if reference else {}
    return estimates(accumulate(data, metrics, batch_size, "scoring"), real)
