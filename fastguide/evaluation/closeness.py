"""How close pictures are to the stock ones."""

from torch import Tensor


def psnr(pixels: Tensor, stock: Tensor) -> float:
    """For [B, ...] pixels in [0, 1]: the mean over pictures, each at most 100 dB."""
    return float(-10 * (pixels - stock).flatten(1).square().mean(1).clamp(min=1e-10).log10().mean())
