import re
import tomllib
from pathlib import Path

from fastguide.runtime.extras import EXTRAS, require

ROOT = Path(__file__).parents[1]


def test_the_extras_that_commands_check_are_those_that_pip_installs():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    for extra, packages in EXTRAS.items():
        assert {re.match(r"[\w-]+", line)[0] for line in declared[extra]} - {"fastguide"} == set(packages)
    require(*EXTRAS)  # which finds each under its module's name
    used = "".join(
        re.findall(r"\brequire\((.*)\)", "".join(p.read_text("utf-8") for p in ROOT.glob("fastguide/**/*.py")))
    )
    assert set(re.findall(r'"(\w+)"', used)) <= EXTRAS.keys()
