"""The JSON file that says what a saved schedule or plan is."""

import json
from pathlib import Path
from typing import Any

MAX_BYTES = 1 << 20


def read_settings(path: Path, newest: int) -> dict[str, Any]:
    """Its content, whose `format_version` must be at most `newest`. Any fault is a `ValueError`."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is truncated, or not JSON ({error})") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("format_version"), int):
        raise ValueError("it has no format_version, so fastguide did not write it")
    if (version := settings["format_version"]) > newest:
        raise ValueError(f"it has format {version}, newer than this release's {newest}: upgrade fastguide")
    return settings
