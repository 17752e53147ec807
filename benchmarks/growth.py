"""How the readers' time and memory grow, from a usual size to ten times it.

    python -m benchmarks.growth [CASE ...]

Each reading runs in a new process. Its memory is the peak beyond what was held before, which only Linux can tell.
"""

import functools
import io
import multiprocessing
import random
import re
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fastguide.data.samples import Source
from fastguide.data.selection import select
from fastguide.data.sources import read_samples

CAPTION = "a photo of {} people riding horses along a beach at sunset, with gulls over the waves and a pier behind them"


def jpegs(count, size, grain):
    """Copies of one picture, each with a different tail that neither a hash nor a compressor can see through."""
    coarse = np.random.default_rng(0).integers(256, size=(size[1] // grain, size[0] // grain, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize(size).save(buffer := io.BytesIO(), "JPEG")
    return (buffer.getvalue() + random.Random(i).randbytes(buffer.tell()) for i in range(count))


def write_archive(folder, count):
    members = [(f"{i}.jpg", content) for i, content in enumerate(jpegs(count, (256, 256), 16))]
    members += [(f"{i}.txt", CAPTION.format(i).encode()) for i in range(count)]
    with tarfile.open(folder / "photos.tar.gz", "w:gz", compresslevel=1) as archive:
        for name, content in random.Random(0).sample(members, len(members)):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_parquet(folder, count, **options):
    """`datasets` and img2dataset write groups of 100 rows. pyarrow's default is one group, in pages of 1,024 rows."""
    table = pa.table({"image": list(jpegs(count, (512, 512), 8)), "text": list(map(CAPTION.format, range(count)))})
    pq.write_table(table, folder / "photos.parquet", **options)


def write_table(folder, count):
    (folder / "photo.jpg").write_bytes(next(jpegs(1, (64, 64), 8)))
    with (folder / "metadata.csv").open("w") as table:
        table.write("file_name,text\n")
        table.writelines(f'photo.jpg,"{CAPTION.format(i)}"\n' for i in range(count))


def write_photos(folder, count):
    for i, content in enumerate(jpegs(count, (4032, 3024), 16)):
        (folder / f"{i}.jpg").write_bytes(content)
        (folder / f"{i}.txt").write_text(CAPTION.format(i))


def reading(folder):
    return lambda: sum(1 for _ in read_samples(Source(folder)))


def scoring(folder):
    import torch

    from fastguide.evaluation.metrics import load_metrics
    from fastguide.evaluation.scoring import score
    from fastguide.pretrained import DEFAULT_CLIP

    metrics = load_metrics(["clip"], {"clip": DEFAULT_CLIP}, torch.device("cpu"))
    return lambda: score(select(Source(folder), copies=True), None, metrics, 32)


CASES = {
    "tar.gz": (write_archive, reading, 1000),
    "parquet": (functools.partial(write_parquet, row_group_size=100), reading, 1000),
    "parquet-one-group": (write_parquet, reading, 1000),
    "csv": (write_table, reading, 50_000),
    "score": (write_photos, scoring, 10),
}


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(prepare, folder):
    work = prepare(folder)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    held, start = resident_mib("VmRSS"), time.process_time()
    work()
    return time.process_time() - start, resident_mib("VmHWM") - held


def main(names):
    print("| case | samples | MiB on disk | CPU seconds | MiB of memory added |\n|---|---|---|---|---|")
    for name in names or CASES:
        write, prepare, usual = CASES[name]
        for count in (usual, 10 * usual):
            spawn = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
                write(Path(folder), count)
                size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20
                seconds, added = process.submit(measure, prepare, Path(folder)).result()
            print(f"| {name} | {count:,} | {size:,.0f} | {seconds:.2f} | {added:,.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
