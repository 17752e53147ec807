"""The optional packages, and the line that installs each."""

import importlib.util

EXTRAS = {
    "demo": {"sklearn": "scikit-learn", "matplotlib": "matplotlib"},
}


def require(*extras: str) -> None:
    """Fails before any work starts if a package of these extras is missing."""
    missing = {
        name for extra in extras for module, name in EXTRAS[extra].items() if not importlib.util.find_spec(module)
    }
    if missing:
        raise ModuleNotFoundError(
            f"this needs packages that are not installed: pip install {' '.join(sorted(missing))}"
        )
