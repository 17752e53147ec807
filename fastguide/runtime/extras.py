"""The optional packages, and the line that installs each."""

import importlib.util

EXTRAS = {
    "demo": {"sklearn": "scikit-learn", "matplotlib": "matplotlib"},
    "data": {"PIL": "pillow", "pyarrow": "pyarrow", "bs4": "beautifulsoup4", "matplotlib": "matplotlib"},
    "pipelines": {"diffusers": "diffusers", "transformers": "transformers", "einops": "einops"},
    "hub": {"huggingface_hub": "huggingface_hub"},
    "lora": {"peft": "peft"},
    "clip": {"open_clip": "open_clip_torch"},
    "statistics": {"scipy": "scipy"},
    "transformers": {"transformers": "transformers"},
    "fid": {"torchmetrics": "torchmetrics", "torch_fidelity": "torch-fidelity"},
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
