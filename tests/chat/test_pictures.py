"""The model sees a picture as a viewer shows it."""

import io

import pytest
from PIL import Image

from treadle.chat.images import rgb_image


@pytest.mark.parametrize(
    ("mode", "pixels", "options", "greys"),
    [
        ("RGBA", [(0, 0, 0, 255), (0, 0, 0, 0), (0, 0, 0, 128)], {}, [0, 255, 127]),
        ("LA", [(0, 255), (0, 0)], {}, [0, 255]),
        ("RGB", [(0, 0, 0), (1, 1, 1)], {"transparency": (1, 1, 1)}, [0, 255]),
        ("P", [0, 1], {"transparency": 1}, [0, 255]),
        ("I;16", [0, 2**15, 2**16 - 1], {}, [0, 128, 255]),
        ("RGB", [(9, 9, 9)], {}, [9]),
    ],
)
def test_a_drawing_is_on_white_and_keeps_its_greys(mode, pixels, options, greys):
    picture = Image.new(mode, (len(pixels), 1))
    if mode == "P":
        picture.putpalette([0] * 6)
    for at, pixel in enumerate(pixels):
        picture.putpixel((at, 0), pixel)
    picture.save(file := io.BytesIO(), "PNG", **options)
    seen = rgb_image(file.getvalue())
    assert [seen.getpixel((at, 0)) for at in range(len(pixels))] == [(grey,) * 3 for grey in greys]
