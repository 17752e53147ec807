import struct

import numpy as np
import pytest
from PIL import Image

from fastguide.data.images import as_bytes, square, to_rgb, try_rgb
from tests.data.files import encoded


def test_photos_come_upright_opaque_and_in_8_bits():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert to_rgb(encoded(Image.new("RGB", (4, 2)), "JPEG", exif=exif)).size == (2, 4)
    images = [
        Image.new("RGBA", (1, 1), (9, 9, 9, 0)),
        Image.new("L", (1, 1), 70),
        Image.fromarray(np.uint16([[70 << 8]])),
    ]
    assert [to_rgb(encoded(image)).getpixel((0, 0)) for image in images] == [(255,) * 3, (70,) * 3, (70,) * 3]


def test_a_large_jpeg_decoded_small_gives_the_same_square():
    exif = Image.Exif()
    exif[0x0112] = 6  # lying on its side
    colours = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8))
    content = encoded(colours.resize((1200, 800)), "JPEG", exif=exif)
    small, whole = (to_rgb(content, side) for side in (64, None))
    assert (small.size, whole.size) == ((200, 300), (800, 1200))
    small, whole = as_bytes(square(image, 64) for image in (small, whole)).float()
    assert (small - whole).abs().mean() < 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_odd_exif_costs_no_image(format):
    sideways = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + sideways + resolution_as_text + bytes(4)
    assert to_rgb(encoded(Image.new("RGB", (40, 20)), format, exif=odd)).size == (20, 40)
    assert to_rgb(encoded(Image.new("RGB", (40, 20)), format, exif=b"Exif\0\0not tags at all")).size == (40, 20)


def test_a_tiff_is_turned_once():
    assert to_rgb(encoded(Image.new("RGB", (4, 2)), "TIFF", tiffinfo={0x0112: 6})).size == (2, 4)


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("f4", 255), ("f4", 65535), ("i4", 255), ("i4", 65535), ("i4", 2**31 - 1)]
)
def test_float_and_32_bit_tiffs_keep_their_greys(dtype, white):
    greys = np.array([[0, 51, 204]])
    image = to_rgb(encoded(Image.fromarray((greys * white / 255).astype(dtype)), "TIFF"))
    assert (np.asarray(image) == greys[..., None]).all()


@pytest.mark.parametrize("values", [[0, 3.5], [-1, 1], [0, np.nan], [0, 1e9]])
def test_a_tiff_with_no_clear_white_is_broken_and_not_black(values):
    assert "white is unclear" in try_rgb("a", encoded(Image.fromarray(np.float32([values])), "TIFF")).reason
