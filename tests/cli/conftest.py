import pytest
from click.testing import CliRunner

from fastguide.cli import main


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A tiny saved pipeline of each image family, a data set, a judge, and a user's own reward."""
    pytest.importorskip("diffusers")
    from tests import tiny

    root = tmp_path_factory.mktemp("cli")
    for family in tiny.IMAGE_FAMILIES:
        tiny.pipeline(family).save_pretrained(root / family)
    tiny.write_dataset(root / "data", 40)
    tiny.write_judge(root / "judge")
    (root / "own.py").write_text(
        "def redness(images, captions):\n"
        "    wanted = images.new_tensor([1.0 if 'red' in caption else -1.0 for caption in captions])\n"
        "    return wanted * images[:, 0].mean((1, 2))\n"
    )
    return root


@pytest.fixture
def run():
    def invoke(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return invoke
