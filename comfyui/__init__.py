"""The entry point of fastguide's node pack for ComfyUI. It uses the library that lies beside it, and needs no pip."""

import importlib.util
import sys
from pathlib import Path

if sys.version_info < (3, 12):  # noqa: UP036 (ComfyUI starts on older ones too)
    raise ImportError(f"Fastguide needs Python 3.12 or later, and this ComfyUI runs on {sys.version.split()[0]}")


def _load(package: str) -> None:
    """From an installed pack or from the repository, without putting their other folders on the path."""
    here = Path(__file__).resolve().parent
    homes = (home / package / "__init__.py" for home in (here, here.parent, here.parent / "kernels"))
    if package not in sys.modules and (path := next(filter(Path.is_file, homes), None)):
        spec = importlib.util.spec_from_file_location(package, path)
        sys.modules[package] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])


_load("fastguide_kernels")
_load("fastguide")

from .nodes import FastguideGuidance, FastguideSpeed  # noqa: E402

NODE_CLASS_MAPPINGS = {"FastguideSpeed": FastguideSpeed, "FastguideGuidance": FastguideGuidance}
NODE_DISPLAY_NAME_MAPPINGS = {"FastguideSpeed": "Fastguide Speed", "FastguideGuidance": "Fastguide Guidance"}
WEB_DIRECTORY = "web"
