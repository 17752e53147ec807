"""The manual: its examples run, its commands parse, its links lead somewhere, and it names every public name."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import fastguide as fg
from fastguide.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
EXAMPLES = {
    path.name: found for path, text in PAGES.items() if (found := re.findall(r"```python\n(.*?)```", text, re.S))
}


def readers_own(code):
    """What the pages take the reader to have: a loaded pipeline, photos, and the outputs of the commands."""
    if "pipe" not in code:
        return {}
    from tests import tiny
    from tests.reference import random_dial

    pipe = tiny.pipeline("sd3")
    random_dial(pipe.transformer.config.pooled_projection_dim).cpu().save("runs/train")
    tiny.write_dataset(Path("photos"), 8)
    with fg.guide(pipe, calibrate=(plan := fg.Plan())):
        pipe("a red cat")
    plan.save("runs/plan")
    return {"pipe": pipe}


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # for the default cache
    names = readers_own("".join(EXAMPLES[page]))
    for code in EXAMPLES[page]:
        exec(code, names)
    tensors = [value for value in names.values() if isinstance(value, torch.Tensor)]
    assert tensors or names.get("image") or names.get("images") or names.get("schedule")
    assert all(tensor.isfinite().all() for tensor in tensors)


def test_no_example_hides_in_a_text_fence():
    for path, text in PAGES.items():
        assert not any("fg." in block for block in re.findall(r"```text\n(.*?)```", text, re.S)), path


def test_documented_commands_parse():
    text = "\n".join(PAGES.values()).replace("\\\n", "")
    lines = re.findall(r"^fastguide (.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.S)), re.M)
    assert len(lines) > 10
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        main.commands[name].make_context(name, arguments)


def test_links_lead_to_pages_and_headings_that_exist():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), f"{path.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            slugs = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert not anchor or anchor in slugs, f"{path.name} links to {file}#{anchor}"


def test_the_api_page_names_every_public_name():
    assert not [name for name in fg.__all__ if not re.search(rf"`fg\.{name}\b", PAGES[ROOT / "docs/api.md"])]
