import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from fastguide.cli.declared import build, options_of
from fastguide.cli.reading import encoding_option
from fastguide.evaluation.catalogue import METRICS, MetricWeights, extras_of, parse_metrics
from fastguide.runtime.extras import require


@click.command()
@click.argument("data", type=Path)
@click.option("--metrics", default="clip", help=f"Among {', '.join(METRICS)}, with commas between.")
@click.option(
    "--reference", type=Path, help="The real images that fid and dinov2 measure the distance to. They need no captions."
)
@click.option("--batch-size", default=32, type=click.IntRange(1))
@click.option("--json", "as_json", is_flag=True, help="Print only a JSON object.")
@encoding_option
@options_of(MetricWeights)
def score(data: Path, metrics: str, reference: Path | None, batch_size: int, as_json: bool, **values: Any) -> None:
    """Score the captioned images in DATA."""
    names = parse_metrics(metrics)
    distances = [name for name in names if METRICS[name].frechet]
    if distances and reference is None:
        raise ValueError(f"{distances[0]} is a distance to real images: name them with --reference")
    require(*extras_of(names))
    from fastguide.data.samples import Source
    from fastguide.data.selection import select
    from fastguide.evaluation import scoring
    from fastguide.evaluation.metrics import load_metrics
    from fastguide.runtime.processes import default_device

    captioned = any(METRICS[name].captions for name in names)
    scored = select(Source(data, values["encoding"], captioned=captioned), copies=True)
    real = select(Source(reference, values["encoding"], captioned=False)) if reference and distances else None
    loaded = load_metrics(names, dataclasses.asdict(build(MetricWeights, values)), default_device())
    results = scoring.score(scored, real, loaded, batch_size)
    if as_json:
        click.echo(json.dumps({name: estimate.value for name, estimate in results.items()}))
    else:
        click.echo(
            "\n".join(f"{name:<10} {each.value:.4f} +/- {each.margin():.4f} (95%)" for name, each in results.items())
        )
