import json

import pytest

from fastguide.data.prompts import read_prompts
from tests.data.files import karpathy, parquet, write

PROMPTS = ['"Hello" on a sign', "a naïve cat, sitting"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lines.txt", '"Hello" on a sign\n\n  a naïve cat, sitting \n'),
        ("parti.tsv", 'Prompt\tCategory\n"Hello" on a sign\tText\na naïve cat, sitting\t\n'),
        ("excel.tsv", 'Prompt\tCategory\n"""Hello"" on a sign"\tText\n"a naïve cat, sitting"\t\n'),
        ("drawbench.csv", 'Prompts\n\nPrompts,Category\n"""Hello"" on a sign",Text\n"a naïve cat, sitting",\n'),
        ("one column.csv", 'prompt\n"""Hello"" on a sign"\n"a naïve cat, sitting"\n'),
        ("one column from Excel.csv", 'prompt\n"""Hello"" on a sign"\na naïve cat, sitting\n'),
        ("pasted.csv", '```csv\nprompt\n"""Hello"" on a sign"\n"a naïve cat, sitting"\n```\n'),
        ("sep.csv", 'sep=;\nid;TEXT\n1;"""Hello"" on a sign"\n2;a naïve cat, sitting\n'),
    ],
)
def test_prompt_files(name, text, newline, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_prompts(tmp_path / name, "utf-8" if encoding == "utf-8" else "cp1252") == PROMPTS  # a mark wins


def test_a_row_for_each_question_gives_its_prompt_once_and_other_repeats_stay(tmp_path, caplog):
    names, texts = ["a", "a", "b", "a", "c", "", ""], ["a fox", "a fox", "a cat", "a fox", "a fox", "a dog", "a dog"]
    rows = "".join(f"{name},{text},{i}\n" for i, (name, text) in enumerate(zip(names, texts, strict=True)))
    write(
        tmp_path, {"dpg.csv": f"item_id,text,proposition_id\n{rows}", "dpg.parquet": parquet(item_id=names, text=texts)}
    )
    for name in ("dpg.csv", "dpg.parquet"):
        assert read_prompts(tmp_path / name) == ["a fox", "a cat", "a fox", "a dog", "a dog"]
        assert f"{name}: 2 rows repeat" in caplog.text


def test_a_split_or_a_category_is_named_after_the_file(tmp_path, caplog):
    splits = karpathy(["a.jpg"] * 3, ["a fox", "a cat", "a dog"], ["train", "test", "restval"])
    write(tmp_path, {"k.json": json.dumps(splits), "h.json": json.dumps({"anime": ["a fox"], "Photo": ["a cat"]})})
    assert read_prompts(tmp_path / "k.json@train,restval") == ["a fox", "a dog"]
    assert read_prompts(tmp_path / "h.json@photo") == ["a cat"]
    assert not caplog.text
    assert len(read_prompts(tmp_path / "k.json")) == 3
    assert "all its splits are read (restval, test, train)" in caplog.text
    with pytest.raises(ValueError, match=r"no split or category 'val'\. It has restval, test, train"):
        read_prompts(tmp_path / "k.json@val")


def test_a_folder_has_a_prompt_in_each_text_file_or_else_lists_of_them(tmp_path):
    write(tmp_path / "dpg", {"10.txt": PROMPTS[1], "2.TXT": PROMPTS[0] + "\r\n", "._2.txt": b"\0", "2.json": "{}"})
    write(tmp_path / "hps", {"anime.json": json.dumps(PROMPTS[:1]), "photo.json": json.dumps(PROMPTS[1:])})
    assert read_prompts(tmp_path / "dpg") == read_prompts(tmp_path / "hps") == PROMPTS
    with pytest.raises(ValueError, match=r"colour\.txt has 2 lines.*name the file itself"):
        read_prompts(write(tmp_path / "dpg", {"colour.txt": "a red fox\na blue fox\n"}))


def test_an_empty_prompt_file(tmp_path):
    (tmp_path / "empty.txt").write_text("\n \n")
    with pytest.raises(ValueError, match="holds no prompts"):
        read_prompts(tmp_path / "empty.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.json", PROMPTS),
        ("vbench.json", [{"prompt_en": prompt, "dimension": ["colour"]} for prompt in PROMPTS]),
        ("image reward.json", [{"id": i, "text": "?", "prompt": prompt} for i, prompt in enumerate(PROMPTS)]),
        ("coco.json", {"images": [], "annotations": [{"image_id": 1, "caption": prompt} for prompt in PROMPTS]}),
        ("by id.json", {f"id{i}": {"prompt": prompt} for i, prompt in enumerate(PROMPTS)}),
        ("hpsv2.json", {"anime": PROMPTS[:1], "concept-art": PROMPTS[1:]}),
        ("columns.json", {"prompt": PROMPTS, "style": ["anime", "photo"]}),
        ("mjhq.json", {f"a{i}": {"category": "logo", "prompt": prompt} for i, prompt in enumerate(PROMPTS)}),
        ("karpathy.json", karpathy(["a.jpg", "b.jpg"], PROMPTS)),
        ("tifa.json", [{"id": i, "caption": PROMPTS[i], "question": str(k)} for i in range(2) for k in range(3)]),
        ("wrapped.JSON", {"version": 1, "prompts": PROMPTS}),
        ("lines.json", "\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS)),
        ("strings.jsonl", "\n".join(map(json.dumps, PROMPTS))),
    ],
)
def test_json_prompts(name, content, tmp_path):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "text", "first"),
    [
        ("tags.tsv", "prompt\tnegative\na fox\tlowres, text, error\na cat\tlowres, text, error\n", "a fox"),
        ("tags.csv", "prompt;negative\na fox;lowres, text, error\na cat;text\n", "a fox"),
        ("one column.tsv", "prompt\nsign, text, red\na cat\n", "sign, text, red"),
        ("stray marks.tsv", 'prompt\tnote\n"a fox\tx\na cat\t12"\n', '"a fox'),
        ("long.csv", f"id,prompt\n1,{'a' * 140_000}\n2,a cat\n", "a" * 140_000),
        ("joined.csv", "\ufeffid,prompt\n1,a fox\n\ufeffid,prompt\n2,a cat\n", "a fox"),
    ],
    ids=lambda value: value[:20],
)
def test_no_row_is_taken_for_the_header(name, text, first, tmp_path):
    (tmp_path / name).write_text(text, "utf-8")
    assert read_prompts(tmp_path / name) == [first, "a cat"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"sound\r\ncaf\xe9\r\n", "a.txt, line 2: not utf-8 text.*--encoding"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1: not utf-8 text"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: not utf-16le text"),
        ("a.yaml", b"- a fox\n", "not a kind of prompt file"),
        ("a.json", b'["a fox",', "a.json: not JSON"),
        ("a.json", b"[" * 100_000, "a.json: not JSON"),
        ("a.json", b'[{"label": "a fox"}]', "record 1: no caption column"),
        ("a.json", b'["a fox", "cut \\ud83d"]', "record 2: .* half of a character"),
        ("a.csv", b"a fox,red\na sign,text\na cat,grey\n", "no header"),
        ("a.csv", b"Category\nplaces\ntext\nanimals\n", "no header"),
        ("a.csv", b"Prompts\nid,wording\n1,a fox\n", "line 2: more cells than the header"),
        ("a.csv", b"prompt\nsign, text, red\n", "line 2: more cells than the header"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_their_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)
