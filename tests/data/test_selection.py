"""A measurement's images and captions do not depend on how the data is ordered, named or stored."""

import collections
import json
import random

import pytest
from PIL import Image

from fastguide.data.samples import Source
from fastguide.data.selection import select
from tests.data.files import BLUE, GREEN, RED, encoded, parquet, write

IMAGES = [encoded(Image.new("RGB", (4, 4), (i, 0, 0))) for i in range(120)]
ROWS = [(i, f"class {i // 30}, image {i}, wording {j}") for i in range(120) for j in range(5)]


def taken(folder, limit=None, **options):
    batches = select(Source(folder), limit, **options).batches(7)
    found = sorted((pick, image.getpixel((0, 0))[0]) for batch in batches for pick, image in batch.items())
    return [(red, pick.caption) for pick, red in found]


def test_images_are_drawn_at_random_with_one_caption_each_in_any_order_and_layout(tmp_path):
    coco = {
        "images": [{"id": i, "file_name": f"{i}.png"} for i in range(120)],
        "annotations": [{"image_id": i, "caption": caption} for i, caption in ROWS],
    }
    write(
        tmp_path / "coco", {f"{i}.png": image for i, image in enumerate(IMAGES)} | {"captions.json": json.dumps(coco)}
    )
    rows = random.Random(0).sample(ROWS, len(ROWS))
    write(tmp_path / "shard", {"0.parquet": parquet(image=[IMAGES[i] for i, _ in rows], text=[c for _, c in rows])})

    drawn = taken(tmp_path / "coco", 40)
    assert drawn == taken(tmp_path / "shard", 40) == taken(tmp_path / "coco", copies=True)[:40]
    assert len(dict(drawn)) == 40
    assert set(drawn) <= set(ROWS)
    assert min(collections.Counter(red // 30 for red, _ in drawn)[label] for label in range(4)) >= 2
    assert len({caption[-1] for _, caption in drawn}) > 2


def test_copies_count_only_where_they_are_asked_for(tmp_path):
    write(tmp_path, {"a.png": RED, "b.png": RED, "metadata.csv": "file_name,text\na.png,one\nb.png,two\nb.png,three"})
    assert (len(taken(tmp_path)), len(taken(tmp_path, copies=True))) == (1, 2)


def test_broken_images_are_named_counted_and_skipped(tmp_path, caplog):
    write(tmp_path, {"a.heic": b"?", "b.png": GREEN[:45], "c.png": BLUE, "a.txt": "a", "b.txt": "b", "c.txt": "c"})
    assert taken(tmp_path) == [(0, "c")]
    assert all(part in caplog.text for part in ("a.heic", "b.png", "skipped 2 broken images"))
    with pytest.raises(ValueError, match="no usable image: 3 are broken"):
        taken(write(tmp_path, {"c.png": b""}))


def test_a_batch_of_large_photos_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr("fastguide.data.selection.BATCH_PIXELS", 40)
    write(tmp_path, {f"{i}.png": image for i, image in enumerate(IMAGES[:5])})
    assert [len(batch) for batch in select(Source(tmp_path, captioned=False)).batches(32)] == [2, 2, 1]


@pytest.mark.parametrize("change", [lambda path: path.write_bytes(BLUE), lambda path: path.unlink()])
def test_data_that_changes_between_the_passes_is_refused(change, tmp_path):
    selection = select(Source(write(tmp_path, {"a.png": RED, "b.png": GREEN}), captioned=False))
    change(tmp_path / "b.png")
    with pytest.raises(ValueError, match="changed while it was being read"):
        list(selection.batches(8))
