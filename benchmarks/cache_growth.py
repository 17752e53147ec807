"""What a run costs before and between its steps as the data set grows: `python -m benchmarks.cache_growth`."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import torch

from fastguide.data.cache import EncodedDataset, EncodingCache
from fastguide.data.samples import Source
from fastguide.data.split import split
from fastguide.training import batches
from fastguide.workflows.backbone import Backbone
from tests import tiny

CPU = torch.device("cpu")
DRAWN, HELD_OUT, CAPTIONS = 2000, 256, 5
BATCH, STEP_SECONDS = 64, 1.0


def write_data(folder, images):
    folder.mkdir()
    with (folder / "metadata.csv").open("w") as table:
        print("file_name,text", file=table)
        for i in range(images):
            tiny.picture(i).save(folder / f"{i}.png")
            print(*(f"{i}.png,a cat {i} {n}" for n in range(CAPTIONS)), sep="\n", file=table)
    return Source(folder)


def growth(root, images):
    """A run of a fixed length, on a tiny Flux."""
    source, backbone = write_data(root / "data", images), Backbone(tiny.pipeline("flux"), CPU)
    start = time.process_time()
    chosen = split(source, DRAWN, HELD_OUT)
    read = time.process_time()
    EncodingCache(root / "cache", "images", "text", backbone.text_length).fill(source, chosen, backbone)
    encoded = time.process_time()
    files = list((root / "cache").rglob("*.safetensors"))
    tracemalloc.start()
    split(source, DRAWN, HELD_OUT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{chosen.total:,} samples: {len(files):,} entries of {sum(f.stat().st_size for f in files) / 1e6:.1f} MB; "
        f"CPU time {read - start:.1f} s to choose, in {peak / 1e6:.1f} MB, and {encoded - read:.1f} s to encode"
    )


class FluxSized:
    """Encodings as large as FLUX.1-dev's at 512x512."""

    size = 8

    def batch_for(self, at_512, most):
        return at_512

    def encode_images(self, images):
        return torch.ones(len(images), 16, 64, 64)

    def encode_prompts(self, texts, negative=False):
        return {"tokens": torch.ones(len(texts), 512, 4096).bfloat16(), "pooled": torch.ones(len(texts), 768)}


def waiting(root):
    """The step sleeps, as a host does while its GPU works."""
    source = write_data(root / "data", BATCH)
    dataset, _ = EncodingCache(root, "images", "text", 512).fill(source, split(source, BATCH, 0), FluxSized())
    for EncodedDataset.load_ahead in (False, True):
        loaded, waits = batches.random_batches(dataset, BATCH, 0, range(6), CPU), []
        for _ in range(6):
            start = time.perf_counter()
            next(loaded)
            waits.append(time.perf_counter() - start)
            time.sleep(STEP_SECONDS)
        print(f"load_ahead={dataset.load_ahead}: a step waits {1000 * sum(waits[1:]) / 5:.0f} ms for {BATCH} samples")


if __name__ == "__main__":
    for work in (lambda root: growth(root, 2400), lambda root: growth(root, 24_000), waiting):
        with tempfile.TemporaryDirectory() as folder:
            work(Path(folder))
