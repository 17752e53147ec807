"""Every layout gives the same samples, and every fault is named."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fastguide.data.images import as_bytes, square, to_rgb
from fastguide.data.sources import read_images, survey

CAPTIONS = ["a café, at night", 'the "moon"; full', "=1+1"]
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
NAMES = ["0.png", "1.PNG", "2.v1.png"]


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


FILES = {name: encoded(Image.new("RGB", (4, 3), colour)) for name, colour in zip(NAMES, COLOURS, strict=True)}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def beside(suffix, encode=str.encode):
    return {name.rpartition(".")[0] + suffix: encode(caption) for name, caption in zip(NAMES, CAPTIONS, strict=True)}


COCO = {
    "images": [{"id": 10 + i, "file_name": name} for i, name in enumerate(NAMES)],
    "annotations": [{"id": i, "image_id": 10 + i, "caption": caption + " \n"} for i, caption in enumerate(CAPTIONS)],
}
CSV = 'file_name,text\n0.png,"a café, at night"\n1.PNG,"the ""moon""; full"\n2.v1.png,=1+1\n'
SHEET = "My photos;;\r\n;;\r\nFile Name; CAPTION;\r\n0.png;a café, at night;\r\n;;\r\n"
SHEET += '1.PNG;"the ""moon""; full";\r\n.\\2.v1.png;=1+1;\r\n'
LAYOUTS = {
    "csv": FILES | {"metadata.csv": CSV},
    "csv with a byte order mark": FILES | {"Metadata.CSV": CSV.encode("utf-8-sig")},
    "csv in utf-16": FILES | {"metadata.csv": CSV.encode("utf-16")},
    "csv from a spreadsheet": FILES | {"metadata.csv": SHEET.encode("cp1252")},
    "jsonl": FILES
    | {
        "metadata.jsonl": "\n\n".join(
            json.dumps({"file_name": n, "Prompt": c}) for n, c in zip(NAMES, CAPTIONS, strict=True)
        )
    },
    "parquet metadata": FILES | {"metadata.parquet": parquet(file_name=NAMES, text=CAPTIONS)},
    "in a subfolder": {f"train/{name}": content for name, content in (FILES | {"metadata.csv": CSV}).items()},
    "txt": FILES | beside(".txt") | {"._0.png": b"a Mac's resource fork"},
    "caption": FILES | beside(".CAPTION", lambda caption: (caption + "\r\n").encode("cp1252")),
    "coco": {f"val2014/{n}": c for n, c in FILES.items()} | {"annotations/captions_val2014.json": json.dumps(COCO)},
    "tar": {"00.tar": tar(FILES | beside(".txt")), "00.parquet": parquet(url=["beside the shard"])},
    "tar with json": {
        "00.tar": tar(FILES | beside(".json", lambda caption: json.dumps({"Caption": caption}).encode()))
    },
    "parquet shard": {
        "data/0.parquet": parquet(image=[{"bytes": c, "path": n} for n, c in FILES.items()], caption=CAPTIONS)
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, tmp_path):
    write(tmp_path, LAYOUTS[layout])
    assert survey(tmp_path) == 3
    assert [(image.getpixel((0, 0)), caption) for image, caption in read_images(tmp_path)] == list(
        zip(COLOURS, CAPTIONS, strict=True)
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "is empty"),
        (FILES, "0.png has no caption"),
        ({"metadata.csv": CSV}, r"line 2: the image .*0.png is missing"),
        (FILES | {"metadata.csv": CSV.replace("=1+1", " ")}, "line 4: the caption is missing"),
        (FILES | {"metadata.csv": CSV.replace("=1+1", "one, two")}, "line 4: more cells than the header"),
        (FILES | {"metadata.csv": CSV.replace("=1+1", '"open')}, "quotation marks"),
        (FILES | {"metadata.csv": CSV.replace("text", "label")}, "no header with a caption column"),
        (FILES | {"metadata.csv": CSV.replace("0.png", "../0.png")}, "points outside its folder"),
        (FILES | {"metadata.csv": CSV, "metadata.jsonl": ""}, "several caption files"),
        ({"0.tar": tar({"../0.png": b""})}, "points outside its folder"),
        ({"0.tar": tar({"/0.png": b""})}, "points outside its folder"),
        ({"0.tar": tar(FILES)}, "0.png: the caption is missing"),
        ({"0.tar": tar(FILES | beside(".txt"))[:560]}, "truncated"),
        ({"0.tar": tar(FILES | beside(".json", lambda _: b"7"))}, "0.png: expected a JSON object"),
        ({"0.parquet": b"PAR1"}, "truncated or not Parquet"),
        ({"captions.json": "[]"}, "not a COCO captions file"),
        ({"big.png": encoded(Image.new("1", (12_000, 12_000))), "big.txt": "big"}, "big.png has more than"),
    ],
)
def test_faults_are_named_before_any_work(files, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        survey(write(tmp_path, files))


def test_broken_images_are_named_counted_and_skipped(tmp_path, caplog):
    write(tmp_path, LAYOUTS["csv"] | {"0.png": b"not an image", "1.PNG": FILES["1.PNG"][:45]})
    assert [caption for _, caption in read_images(tmp_path)] == CAPTIONS[2:]
    assert all(part in caplog.text for part in ("0.png", "1.PNG", "skipped 2 broken images"))


def test_photos_come_upright_opaque_and_in_8_bits():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert to_rgb(encoded(Image.new("RGB", (4, 2)), "JPEG", exif=exif)).size == (2, 4)
    images = [
        Image.new("RGBA", (1, 1), (9, 9, 9, 0)),
        Image.new("L", (1, 1), 70),
        Image.fromarray(np.uint16([[70 << 8]])),
    ]
    assert [to_rgb(encoded(image)).getpixel((0, 0)) for image in images] == [(255,) * 3, (70,) * 3, (70,) * 3]


def test_a_large_jpeg_decoded_small_gives_the_same_square():
    exif = Image.Exif()
    exif[0x0112] = 6  # lying on its side
    colours = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8))
    content = encoded(colours.resize((1200, 800)), "JPEG", exif=exif)
    small, whole = (to_rgb(content, side) for side in (64, None))
    assert (small.size, whole.size) == ((200, 300), (800, 1200))
    small, whole = as_bytes(square(image, 64) for image in (small, whole)).float()
    assert (small - whole).abs().mean() < 1
