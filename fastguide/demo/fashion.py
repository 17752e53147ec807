"""Fashion-MNIST (Zalando Research, MIT licence), from its four standard files."""

import gzip
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fastguide.demo.testbed import Images

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASS_NAMES = (
    "a t-shirt", "trousers", "a pullover", "a dress", "a coat",
    "a sandal", "a shirt", "a sneaker", "a bag", "an ankle boot"
)  # fmt: skip
CAPTIONS = [f"a photo of {name}" for name in CLASS_NAMES]


def _read(path: Path, header_bytes: int) -> Tensor:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: apt-get install dataset-fashion-mnist, or name its folder")
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=header_bytes)


def load_fashion(folder: Path, device: torch.device, side: int = 14) -> tuple[Images, Images]:
    """The training and test sets."""

    def split(name: str) -> Images:
        pixels = _read(folder / f"{name}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 127.5 - 1
        labels = _read(folder / f"{name}-labels-idx1-ubyte.gz", 8).long()
        return Images(F.adaptive_avg_pool2d(pixels, side).to(device), F.one_hot(labels).float().to(device))

    return split("train"), split("t10k")
