"""The `shapes` task: a picture of one coloured shape, and a request to name both."""

import io
import itertools
import random
from typing import Any

from treadle.errors import missing_extra

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
SIDES = {"circle": 64, "square": 4, "triangle": 3}
QUESTION = "Name the colour and the shape."
SIZE = 128

TEST_ROWS = 6


def _picture(colour: str, shape: str, generator: random.Random) -> bytes:
    try:
        from PIL import Image, ImageDraw
    except ImportError as error:
        raise missing_extra("The shapes recipe", "vision") from error

    radius = generator.randint(SIZE // 4, SIZE // 3)
    x, y = (generator.randint(radius + 4, SIZE - radius - 4) for _ in range(2))
    picture, file = Image.new("RGB", (SIZE, SIZE), "white"), io.BytesIO()
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), SIDES[shape], fill=colour)
    picture.save(file, "PNG")
    return file.getvalue()


def _rows() -> list[dict[str, Any]]:
    """One row for each colour and shape, so that no pair in the test is seen in training.

    So few are enough, and a CPU takes seconds to encode each.
    """
    generator = random.Random(0)
    pairs = list(itertools.product(COLOURS, SIDES))
    generator.shuffle(pairs)
    return [{"prompt": QUESTION, "image": _picture(*pair, generator), "answer": " ".join(pair)} for pair in pairs]


def train() -> list[dict[str, Any]]:
    return _rows()[TEST_ROWS:]


def test() -> list[dict[str, Any]]:
    return _rows()[:TEST_ROWS]
