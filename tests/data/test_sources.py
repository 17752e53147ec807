"""Every layout gives the same samples, and every fault is named."""

import io
import json
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fastguide.data.images import to_rgb
from fastguide.data.samples import Source
from fastguide.data.sources import read_samples
from fastguide.runtime.outputs import own_files
from tests.data.files import (
    BLUE,
    CAPTIONS,
    COLOURS,
    EXPECTED,
    FILES,
    GREEN,
    NAMES,
    RED,
    beside,
    contents,
    encoded,
    karpathy,
    parquet,
    survey,
    tar,
    under,
    write,
)

COCO = {
    "images": [{"id": 10 + i, "file_name": name} for i, name in enumerate(NAMES)],
    "annotations": [{"id": i, "image_id": 10 + i, "caption": caption + " \n"} for i, caption in enumerate(CAPTIONS)],
}
CSV = 'file_name,text\n0.png,"a café, at night"\n1.PNG,"the ""moon""; full"\n2.v1.png,=1+1\n'
SHEET = "My photos;;\r\n;;\r\nFile Name; CAPTION;\r\n0.png;a café, at night;\r\n;;\r\n"
SHEET += '1.PNG;"the ""moon""; full";\r\n.\\2.v1.png;=1+1;\r\n'
PAIRS = FILES | beside(".txt")
FACTS = beside(".json", lambda caption: json.dumps({"Caption": caption}).encode())
KINDS = ["animals", "logo", "logo"]
MJHQ = json.dumps({f"a{i}": {"category": KINDS[i], "prompt": caption} for i, caption in enumerate(CAPTIONS)})
MJHQ_IMAGES = {f"{KINDS[i]}/a{i}.jpg": content for i, content in enumerate(FILES.values())}
LAYOUTS = {
    "Karpathy's COCO": under("val2014", FILES)
    | {"dataset_coco.json": json.dumps(karpathy(NAMES, CAPTIONS, filepath="val2014"))},
    "Karpathy's Flickr": under("flickr30k-images", FILES)
    | {"dataset_flickr30k.json": json.dumps(karpathy(NAMES, CAPTIONS))},
    "MJHQ": MJHQ_IMAGES | {"meta_data.json": MJHQ},
    "MJHQ, extracted into a folder": under("mjhq30k_imgs", MJHQ_IMAGES) | {"meta_data.json": MJHQ},
    "another tool's meta_data.json": PAIRS | {"meta_data.json": '{"version": 1}'},
    "csv": FILES | {"metadata.csv": CSV},
    "csv with a byte order mark": FILES | {"Metadata.CSV": CSV.encode("utf-8-sig")},
    "csv in utf-16": FILES | {"metadata.csv": CSV.encode("utf-16")},
    "csv from a spreadsheet": FILES | {"metadata.csv": SHEET},
    "jsonl": FILES
    | {
        "metadata.jsonl": "\n\n".join(
            json.dumps({"file_name": n, "Prompt": c}) for n, c in zip(NAMES, CAPTIONS, strict=True)
        )
    },
    "parquet metadata": FILES | {"metadata.parquet": parquet(file_name=NAMES, text=CAPTIONS)},
    "in a subfolder": {f"train/{name}": content for name, content in (FILES | {"metadata.csv": CSV}).items()},
    "txt": FILES | beside(".txt") | {"._0.png": b"a Mac's resource fork"},
    "caption": FILES | beside(".CAPTION", lambda caption: (caption + "\r\n").encode("utf-32")),
    "coco": {f"val2014/{n}": c for n, c in FILES.items()} | {"annotations/captions_val2014.json": json.dumps(COCO)},
    "tar": {"00.tar": tar(FILES | beside(".txt")), "00.parquet": parquet(url=["beside the shard"])},
    "tar with json": {"00.tar": tar(FILES | FACTS)},
    "tar.gz": {"00.tar.gz": tar(beside(".txt") | FILES, "w:gz")},
    "an archive beside its extraction": {"photos.tar": tar(PAIRS)} | under("unpacked", PAIRS),
    "an archive that is extracted in part": {"0.tar": tar(PAIRS), "2.v1.png": BLUE, "2.v1.txt": CAPTIONS[2]},
    "img2dataset's files": under("00000", PAIRS | FACTS)
    | {"00000.parquet": parquet(caption=CAPTIONS, key=NAMES), "00000_stats.json": "{}"},
    "img2dataset's parquet": {
        "00000.parquet": parquet(jpg=[RED, None, GREEN, BLUE], caption=[CAPTIONS[0], None, *CAPTIONS[1:]])
    },
    "a raw file beside each photo": PAIRS | {"0.CR2": "raw", "0.npz": "latents", "README.txt": "About"},
    "json records": FILES
    | {"captions.json": json.dumps([{"image": n, "caption": c} for n, c in zip(NAMES, CAPTIONS, strict=True)])},
    "parquet shard": {
        "data/0.parquet": parquet(image=[{"bytes": c, "path": n} for n, c in FILES.items()], caption=CAPTIONS)
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, tmp_path):
    write(tmp_path, LAYOUTS[layout])
    assert survey(tmp_path) == 3
    assert contents(tmp_path) == EXPECTED
    assert contents(tmp_path, captioned=False) == [(colour, "") for colour in COLOURS]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "is empty"),
        (FILES, "0.png has no caption"),
        ({"metadata.csv": CSV}, r"line 2: the image .*0.png is missing"),
        (FILES | {"metadata.csv": CSV.replace("=1+1", " ")}, "line 4: the caption is missing"),
        (FILES | {"metadata.csv": CSV.replace("=1+1", "one, two")}, "line 4: more cells than the header"),
        (FILES | {"metadata.csv": CSV.replace("=1+1", '"open')}, "quotation marks"),
        (FILES | {"metadata.csv": CSV.replace("text", "label")}, "no header with .* a column named one of text"),
        (FILES | {"metadata.csv": CSV.replace("0.png", "../0.png")}, "points outside its folder"),
        (FILES | {"metadata.csv": CSV, "metadata.jsonl": ""}, "several caption files"),
        ({"0.tar": tar({"../0.png": b""})}, "points outside its folder"),
        ({"0.tar": tar({"/0.png": b""})}, "points outside its folder"),
        ({"0.tar": tar(FILES)}, "0.png: the caption is missing"),
        (FILES | {"metadata.csv": CSV.replace("0.png", "/0.png")}, "points outside its folder"),
        (FILES | {"metadata.csv": CSV.replace("0.png", "C:\\0.png")}, "points outside its folder"),
        (FILES | {"metadata.csv": CSV.replace("text", "text,Text")}, "two columns are named text"),
        (FILES | {"metadata.csv": CSV.encode().replace(b"=", b"\xe9")}, "csv, line 4: not utf-8 .* --encoding"),
        ({"0.tar": tar({"a.png": RED, "a.txt": b"caf\xe9"})}, "0.tar: a.txt, line 1: not utf-8"),
        ({"0.tar": tar(PAIRS | {"./0.png": BLUE})}, "holds 0.png twice"),
        ({"Cat.png": RED, "cat.png": BLUE, "cat.txt": "blue"}, "Cat.png has no caption"),
        ({"0.tar": tar(FILES | beside(".json", lambda _: b"7"))}, "0.json: expected a JSON object"),
        ({"0.parquet": b"PAR1"}, "truncated or not Parquet"),
        (under("real", MJHQ_IMAGES) | under("made", MJHQ_IMAGES) | {"meta_data.json": MJHQ}, "is in both"),
        ({"meta_data.json": MJHQ}, r"record 1: the image .*animals/a0.jpg is missing"),
        ({"dataset_coco.json": '{"images": [{"sentences": []}]}'}, "not a Karpathy split"),
        ({"captions.json": "{}"}, "not a COCO captions file"),
        ({"big.png": encoded(Image.new("1", (12_000, 12_000))), "big.txt": "big"}, "big.png has more than"),
    ],
)
def test_faults_are_named_before_any_work(files, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        survey(write(tmp_path, files))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("encoding", "caption"), [("shift_jis", "赤い猫"), ("gbk", "红色的猫"), ("cp1251", "кошка")])
def test_an_encoding_is_named_and_never_guessed(encoding, caption, packed, tmp_path):
    files = {"a.png": RED, "a.txt": caption.encode(encoding)}
    write(tmp_path, {"0.tar": tar(files)} if packed else files)
    with pytest.raises(ValueError, match=r"a\.txt, line 1: .*--encoding"):
        survey(tmp_path)
    assert contents(tmp_path, encoding=encoding) == [(COLOURS[0], caption)]


@pytest.mark.parametrize("packed", [False, True])
def test_no_captioned_picture_vanishes_or_takes_anothers_caption(packed, tmp_path, caplog):
    files = {"Cat.png": RED, "Cat.txt": b"upper", "DOG.jfif": BLUE, "cat.png": GREEN, "cat.txt": b"lower"}
    files |= {"dog.TXT": b"dog", "e.HEIC": b"?", "e.txt": b"heic", "f.odd": RED, "f.txt": b"odd", "lost.txt": b"lost"}
    write(tmp_path, {"0.tar": tar(files)} if packed else files)
    red, green, blue = COLOURS
    assert contents(tmp_path) == [(red, "upper"), (blue, "dog"), (green, "lower"), (None, "heic"), (red, "odd")]
    assert "1 of the text files belong to no image, such as lost.txt" in caplog.text


@pytest.mark.parametrize("name", ["0.png", "0.txt", "3.tar", "metadata.csv"])
def test_a_link_that_leads_nowhere_is_named(name, tmp_path):
    (write(tmp_path, PAIRS) / name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=f"{name} is missing: its link leads nowhere"):
        survey(tmp_path)


def test_a_split_or_a_category_is_named_after_the_file(tmp_path):
    splits = json.dumps(karpathy(NAMES, CAPTIONS, ["test", "train", "restval"], filepath="val2014"))
    write(tmp_path, under("images/val2014", FILES) | {"annotations/dataset_coco.json": splits})
    write(tmp_path, MJHQ_IMAGES | {"meta_data.json": MJHQ})
    assert contents(tmp_path / "annotations/dataset_coco.json@train,restval") == EXPECTED[1:]
    assert contents(tmp_path / "meta_data.json@animals") == EXPECTED[:1]


FORMS = {
    "PIL": lambda path: Image.open(path).convert("RGBA"),
    "path": lambda path: path,
    "name": str,
    "bytes": lambda path: path.read_bytes(),
    "an undecoded cell": lambda path: {"bytes": path.read_bytes(), "path": "gone.png"},
    "array": lambda path: np.array(Image.open(path).convert("RGB")),
    "tensor": lambda path: torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1) / 255,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_sequence_of_pairs_or_of_rows(form, tmp_path):
    pairs = [(FORMS[form](write(tmp_path, FILES) / name), text) for name, text in zip(NAMES, CAPTIONS, strict=True)]
    rows = [{"id": 7, "Image": image, "caption": [text]} for image, text in pairs]
    assert contents(pairs) == contents(rows) == EXPECTED
    assert survey(pairs) == 3


def test_an_image_in_memory_is_turned_upright_and_is_not_changed():
    (tags := Image.Exif())[0x0112] = 6
    image = Image.open(io.BytesIO(encoded(Image.new("RGB", (4, 2)), "JPEG", exif=tags)))
    (sample,) = read_samples(Source([(image, "a photo")]))
    assert (to_rgb(sample.read()).size, image.size, image.getexif()[0x0112]) == ((2, 4), (4, 2), 6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "the data is empty"),
        (["a fox", "a cat"], "item 0 of the data is neither"),
        ([(RED, "red"), (RED, 7)], "item 1 of the data: the caption 7 is not a string"),
        ([(torch.full((3, 4, 4), -0.5), "red")], r"item 0 of the data: .* floats in \[0, 1\]"),
        ([("gone.png", "red")], "the image gone.png is missing"),
        ({"train": [(RED, "red")]}, "one split of a table"),
        (iter([(RED, "red")]), "is a list_iterator"),
    ],
)
def test_faults_of_a_sequence_are_named(data, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        survey(data)


def test_a_linked_folder_counts_once(tmp_path):
    write(tmp_path, under("photos", PAIRS))
    (tmp_path / "latest").symlink_to("photos")
    (tmp_path / "photos/up").symlink_to("..")
    assert contents(tmp_path) == EXPECTED


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_may_be_stored_either_way(on_disk, in_table, tmp_path):
    name = "été/café.png"
    table = f"file_name,text\n{unicodedata.normalize(in_table, name)},red"
    write(tmp_path / "table", {unicodedata.normalize(on_disk, name): RED, "metadata.csv": table})
    pair = {unicodedata.normalize(on_disk, "é.png"): RED, unicodedata.normalize(in_table, "é.txt"): "red"}
    write(tmp_path / "pair", pair)
    assert contents(tmp_path) == [(COLOURS[0], "red")] * 2


def test_an_absolute_path_may_point_inside_the_folder(tmp_path):
    write(tmp_path / "data", FILES | {"metadata.csv": CSV.replace("0.png", str(tmp_path / "data/0.png"))})
    (tmp_path / "link").symlink_to("data")
    assert contents(tmp_path / "data") == contents(tmp_path / "link") == EXPECTED


def test_photos_need_no_captions_where_none_are_wanted(tmp_path):
    write(tmp_path, FILES | {"3.heic": "?", "notes.txt": b"\xff"})
    assert contents(tmp_path, captioned=False) == [(colour, "") for colour in (*COLOURS, None)]


def test_a_runs_output_is_not_data(tmp_path):
    write(tmp_path, PAIRS | {"runs/out/plot.png": RED})
    assert contents(tmp_path, exclude=(tmp_path / "runs/../runs/out",)) == EXPECTED
    shutil.rmtree(tmp_path / "runs")
    with own_files(tmp_path, ["grid.png"]):
        write(tmp_path, {"grid.png": RED})
    assert survey(tmp_path, exclude=(tmp_path,)) == 3
