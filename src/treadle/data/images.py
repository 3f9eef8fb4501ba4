"""Gathers a row's images into its prompt, as checked data URLs."""

import logging
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from treadle.chat import as_messages
from treadle.chat.images import data_url, image_bytes, is_image, map_images, source_of
from treadle.data.columns import Cell, find
from treadle.data.prompts import Prompt
from treadle.data.readers.json_rows import unpacked
from treadle.data.rows import DataRow
from treadle.errors import TreadleError
from treadle.types import Message

log = logging.getLogger(__name__)

MARK = "<image>"
_BASE64_IMAGE = re.compile(r"(iVBOR|/9j/|R0lGOD|UklGR)[\w+/]{20}")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".svg", ".heic", ".avif")


def find_images(row: DataRow, shown: Sequence[str], folder: Path | None) -> Cell | None:
    """The images of the `shown` columns, or else of `images` or `image`, as one list."""
    named = [cell for name in shown if (cell := find(row, name))]
    if named:
        return Cell(named[0].column, [image for cell in named for image in _listed(cell)])
    for cell in (find(row, "images"), find(row, "image")):
        if cell and holds_images(cell, folder):
            return Cell(cell.column, _listed(cell))
    return None


def holds_images(cell: Cell | None, folder: Path | None) -> bool:
    return cell is not None and any(_looks_like_image(value, folder) for value in _listed(cell))


def check_no_lost_image(row: DataRow, prompt: Cell) -> None:
    """Refuses a row that plainly means a picture and has none. An `image` may also be a container's name."""
    for cell in filter(None, (find(row, "images"), find(row, "image"))):
        values = _listed(cell)
        if values and (MARK in str(prompt.value) or _BASE64_IMAGE.match(str(values[0]))):
            raise TreadleError(
                f"{row.where}, column {cell.column!r}: {values[0]!r:.60} is neither an image file that exists nor a "
                "data URL (data:image/png;base64,...). Give it one of those."
            )
        if values:
            _warn_once(cell.column)


def with_images(prompt: Prompt, column: Cell | None, folder: Path | None, where: str) -> Prompt:
    """The prompt with the column's images: at its marks for them, or else before the first user message's text."""
    sources = list(column.value) if column else []
    if sources:
        prompt = [_marks_as_parts(message) for message in as_messages(prompt)]
        parts = [part for message in prompt if isinstance(message["content"], list) for part in message["content"]]
        places = sum(is_image(part) and source_of(part) is None for part in parts)
        if places not in (0, len(sources)):
            raise TreadleError(f"{where}: the prompt marks {places} places for images, but the row has {len(sources)}.")
        if not places:
            first = next(message for message in prompt if message["role"] == "user")
            text = [_text(first["content"])] if isinstance(first["content"], str) else first["content"]
            first["content"] = [{"type": "image"}] * len(sources) + text

    def inline(part: dict[str, Any]) -> dict[str, Any]:
        source = source_of(part)
        image = image_bytes(sources.pop(0) if source is None and sources else source, folder)
        return {"type": "image_url", "image_url": {"url": data_url(image)}}

    try:
        return map_images(prompt, inline)
    except TreadleError as error:
        raise TreadleError(f"{where}: {error}") from error


def _listed(cell: Cell) -> list[Any]:
    value = unpacked(cell.value)
    if isinstance(value, list):
        return value
    return [value] if value else []


def _marks_as_parts(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, str) or MARK not in content:
        return message | {"content": content}
    pieces = [part for text in content.split(MARK) for part in ({"type": "image"}, _text(text))]
    return message | {"content": [part for part in pieces[1:] if part != _text("")]}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _looks_like_image(value: Any, folder: Path | None) -> bool:
    if isinstance(value, dict):
        return bool(value.keys() & {"bytes", "path"})
    if not isinstance(value, str):
        return isinstance(value, bytes | Path) or type(value).__module__.startswith("PIL.")
    if value.startswith(("data:", "http://", "https://")) or value.lower().endswith(_SUFFIXES):
        return True
    return folder is not None and len(value.encode()) < 256 and (folder / value).is_file()


@cache
def _warn_once(column: str) -> None:
    log.warning("The column %r holds no image file, bytes or data URL, so the model is not shown it.", column)
