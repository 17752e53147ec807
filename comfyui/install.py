"""Copies the node pack, with the library inside it, into a ComfyUI. It installs no package, so torch stays as it is."""

import argparse
import shutil
import tempfile
from pathlib import Path

NAME = "comfyui-fastguide"
PACK = Path(__file__).resolve().parent
REPOSITORY = PACK.parent


def install(root: Path) -> Path:
    """`root` is ComfyUI's folder, or that of the portable build. An earlier copy is replaced once the new is whole."""
    homes = [home for home in (root / "custom_nodes", root / "ComfyUI/custom_nodes") if home.is_dir()]
    if not homes:
        raise FileNotFoundError(f"{root} is not ComfyUI's folder: it has no custom_nodes")
    target = homes[0] / NAME
    if target.is_symlink() or (target.exists() and not (target / "fastguide_kernels").is_dir()):
        raise FileExistsError(f"{target} is not a copy that this script made: move it away first")
    skipped = shutil.ignore_patterns("__pycache__", "install.py")  # ComfyUI-Manager would run a file of this name
    with tempfile.TemporaryDirectory(".disabled", dir=homes[0]) as scratch:  # which ComfyUI never loads
        new = shutil.copytree(PACK, Path(scratch, "new"), ignore=skipped)
        for package in (REPOSITORY / "fastguide", REPOSITORY / "kernels/fastguide_kernels"):
            shutil.copytree(package, new / package.name, ignore=skipped)
        shutil.copy(REPOSITORY / "LICENSE", new)
        if target.exists():
            target.rename(Path(scratch, "old"))
        return new.rename(target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="ComfyUI's folder, or that of its portable build")
    try:
        print(f"The nodes are in {install(parser.parse_args().path)}. Restart ComfyUI to see them.")
    except OSError as error:
        raise SystemExit(str(error)) from None
