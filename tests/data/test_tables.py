import pytest

from fastguide.data.tables import read_prompts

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
        ("sep.csv", 'sep=;\nid;TEXT\n1;"""Hello"" on a sign"\n2;a naïve cat, sitting\n'),
    ],
)
def test_prompt_files(name, text, newline, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


def test_an_empty_prompt_file(tmp_path):
    (tmp_path / "empty.txt").write_text("\n \n")
    with pytest.raises(ValueError, match="holds no prompts"):
        read_prompts(tmp_path / "empty.txt")
