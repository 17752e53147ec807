"""Puts the node pack into a ComfyUI: `python -m fastguide.hosts.comfyui PATH`. It needs no package but this one."""

import argparse
import importlib.util
import shutil
from pathlib import Path

NAME = "comfyui-fastguide"


def install(root: Path) -> Path:
    if not (root / "custom_nodes").is_dir():
        raise SystemExit(f"{root} is not ComfyUI's folder: it has no custom_nodes")
    spec = importlib.util.find_spec("fastguide_comfyui")  # the wheel's name for the repository's comfyui/
    source = Path(spec.origin).parent if spec and spec.origin else Path(__file__).parents[3] / "comfyui"
    skipped = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, root / "custom_nodes" / NAME, ignore=skipped, dirs_exist_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="ComfyUI's folder")
    print(f"The nodes are in {install(parser.parse_args().path)}. Restart ComfyUI to see them.")
