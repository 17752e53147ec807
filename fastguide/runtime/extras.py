"""The optional packages, and the line that installs each."""

import importlib.util

# What each extra of pyproject.toml adds to the extras that it includes.
EXTRAS = {
    "cpu": ("numba",),
    "demo": ("scikit-learn", "matplotlib"),
    "hub": ("huggingface_hub",),
    "distributed": ("accelerate",),
    "lora": ("peft",),
    "data": ("pillow", "pyarrow", "beautifulsoup4"),
    "clip": ("open_clip_torch",),
    "transformers": ("transformers",),
    "fid": ("torchmetrics", "torch-fidelity"),
    "score": ("scipy",),
    "pipelines": ("diffusers", "transformers", "accelerate", "sentencepiece", "ftfy", "einops", "matplotlib"),
}
MODULES = {
    "scikit-learn": "sklearn",
    "pillow": "PIL",
    "beautifulsoup4": "bs4",
    "open_clip_torch": "open_clip",
    "torch-fidelity": "torch_fidelity",
}


def require(*extras: str) -> None:
    """Fails before any work starts if a package of these extras is missing."""
    packages = {name for extra in extras for name in EXTRAS[extra]}
    missing = [name for name in packages if not importlib.util.find_spec(MODULES.get(name, name))]
    if missing:
        raise ModuleNotFoundError(
            f"this needs packages that are not installed: pip install {' '.join(sorted(missing))}"
        )
