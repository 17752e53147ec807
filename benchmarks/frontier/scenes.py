"""Captioned scenes: a Fashion-MNIST garment in some colour, on some background, at some place.

A fifth of the 540 combinations are held out. Captions are made from the labels, each in one of three wordings.
"""

import itertools

import torch
import torch.nn.functional as F

from examples.fashion_pipeline import CLASS_NAMES
from fastguide.demo.testbed import Images

SIDE, GARMENT_SIDE = 32, 22
GARMENTS = [name.removeprefix("a ").removeprefix("an ") for name in CLASS_NAMES]
COLOURS = {
    "red": (1, 0.2, 0.2),
    "orange": (1, 0.6, 0.15),
    "yellow": (0.95, 0.95, 0.25),
    "green": (0.3, 0.95, 0.35),
    "blue": (0.35, 0.6, 1),
    "pink": (1, 0.55, 0.85),
}
BACKGROUNDS = {"black": (0.03, 0.03, 0.03), "navy": (0.05, 0.05, 0.3), "brown": (0.27, 0.15, 0.05)}
PLACES = {"left": 0, "middle": 5, "right": 10}
WORDINGS = (
    "{colour} {garment} at the {place}, on a {background} background",
    "{background} backdrop with {colour} {garment}, {place}",
    "{place} of the photo: {garment} in {colour} against {background}",
)
SIZES = [len(GARMENTS), len(COLOURS), len(BACKGROUNDS), len(PLACES)]
# Each caption's garment, colour, background, place and wording.
LABELS = torch.cartesian_prod(*map(torch.arange, [*SIZES, len(WORDINGS)]))
CAPTIONS = [
    wording.format(garment=garment, colour=colour, background=background, place=place)
    for garment, colour, background, place, wording in itertools.product(
        GARMENTS, COLOURS, BACKGROUNDS, PLACES, WORDINGS
    )
]
HELD_OUT = LABELS[:, :4].sum(1) % 5 == 0


def compose(fashion, allowed, count):
    """Scenes of the first `count` garments. `cond` is the index of each one's caption, among those `allowed`."""
    generator, garments = torch.Generator().manual_seed(0), fashion.cond[:count].argmax(1).cpu()
    fitting = allowed & (LABELS[:, 0] == garments[:, None])
    captions = torch.multinomial(fitting.float(), 1, generator=generator)[:, 0]
    _, colour, background, place, _ = LABELS[captions].T

    def shades(table, chosen, jitter):
        exact = torch.tensor(list(table.values()))[chosen]
        return (exact + jitter * torch.randn(exact.shape, generator=generator)).clamp(0, 1)[..., None, None]

    small = F.interpolate(fashion.pixels[:count].cpu() / 2 + 0.5, GARMENT_SIDE, mode="bilinear", antialias=True)
    cover, top = torch.zeros(count, 1, SIDE, SIDE), (SIDE - GARMENT_SIDE) // 2
    for index, left in enumerate(PLACES.values()):
        cover[place == index, :, top : top + GARMENT_SIDE, left : left + GARMENT_SIDE] = small[place == index]
    pixels = torch.lerp(shades(BACKGROUNDS, background, 0.04), shades(COLOURS, colour, 0.08), cover)
    return Images((2 * pixels - 1).to(fashion.pixels.device), captions.to(fashion.pixels.device))
