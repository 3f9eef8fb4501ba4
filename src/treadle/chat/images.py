"""Images in messages. Inside Treadle an image is the bytes of its file, and a message holds it as a data URL."""

from __future__ import annotations

import base64
import binascii
import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import TreadleError, missing_extra
from treadle.types import Message

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 20 * 2**20
MOST_PIXELS = 25_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows others, some of which start other programs.
PART_TYPES = ("image", "image_url", "input_image")


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in PART_TYPES


def source_of(part: dict[str, Any]) -> Any:
    """What an image part points to, in OpenAI's spelling or that of transformers. None if it only marks a place."""
    keys = ("image", "image_url", "url", "path", "bytes")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    return source["url"] if isinstance(source, dict) and "url" in source else source


def map_images(prompt: str | list[Message], change: Callable[[dict[str, Any]], Any]) -> str | list[Message]:
    """A copy of the prompt, with each image part changed."""
    if isinstance(prompt, str):
        return prompt
    return [
        message | {"content": [change(part) if is_image(part) else part for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in prompt
    ]


def images_in(prompt: str | list[Message]) -> tuple[bytes, ...]:
    """The prompt's images, in order. It reads no files, so the prompt may come from anyone."""
    found: list[bytes] = []
    map_images(prompt, lambda part: found.append(image_bytes(source_of(part))))
    return tuple(found)


def without_images(prompt: str | list[Message]) -> str | list[Message]:
    """The prompt with only a mark where each image was."""
    return map_images(prompt, lambda _: {"type": "image"})


def read_images(prompt: str | list[Message]) -> str | list[Message]:
    """The prompt with each image as bytes. Paths are read, so the prompt must be the user's own."""
    return map_images(prompt, lambda part: {"type": "image", "image": image_bytes(source_of(part), Path())})


def data_url(image: bytes) -> str:
    """An image as a data URL. It is checked on the way."""
    return f"data:image/{str(open_image(image).format).lower()};base64,{base64.b64encode(image).decode()}"


def image_bytes(source: Any, folder: Path | None = None) -> bytes:
    """An image's file, from bytes, a data URL, a Pillow image or `{bytes, path}`. A path needs a `folder`."""
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, bytes):
        return source
    if type(source).__module__.startswith("PIL."):
        buffer = io.BytesIO()
        source.save(buffer, "PNG")
        return buffer.getvalue()
    if not isinstance(source, str | Path) or not source:
        raise TreadleError("An image is missing: its place holds no path, bytes or data URL.")
    text = str(source)
    if text.startswith("data:"):
        try:
            return base64.b64decode(text.partition(";base64,")[2], validate=True)
        except (binascii.Error, ValueError) as error:
            raise TreadleError(f"An image's data URL is not valid base64: {error}.") from error
    if folder is None:
        raise TreadleError("An image must be a data URL (data:image/png;base64,...). No path or address is opened.")
    if "://" in text:
        raise TreadleError(
            f"The image {text[:200]} is an address, and none is fetched. Download it, and give its path."
        )
    path = folder / Path(text).expanduser()
    try:
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise TreadleError(
            f"The image {str(path)[:200]} cannot be read: {getattr(error, 'strerror', error)}."
        ) from error


def rgb_image(image: bytes) -> Image:
    """The picture as a viewer shows it: upright, in 8 bits a channel, and on white where it is transparent."""
    picture = open_image(image)  # First, since it says what to install.
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # Grey in 16 bits, of which converting would make all but the darkest white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def open_image(image: bytes) -> Image:
    """Decodes a whole image, once its header has shown that it is not too large."""
    try:
        from PIL import Image
    except ImportError as error:
        raise missing_extra("An image", "vision") from error

    too_large = f"An image is too large: the limits are {MOST_BYTES >> 20} MiB and {MOST_PIXELS:,} pixels. Shrink it."
    if len(image) > MOST_BYTES:
        raise TreadleError(too_large)
    try:
        picture = Image.open(io.BytesIO(image), formats=FORMATS)
        if picture.width * picture.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        picture.load()
    except Image.DecompressionBombError as error:
        raise TreadleError(too_large) from error
    except Exception as error:  # Each decoder fails in its own way.
        raise TreadleError(f"An image is corrupt, or is none of {', '.join(FORMATS)}.") from error
    return picture
