"""A row as it was written, and the rules that rows of every format obey."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import TreadleError

MAX_ROW_SIZE = 16_000_000
"""The most characters in one row. A value that is not text counts as one."""
MAX_DEPTH = 64
"""The most levels of lists and objects, the row itself included."""

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_SIZE:,} characters. Shorten or remove it."
TOO_DEEP = f"the row nests lists and objects beyond the limit of {MAX_DEPTH} levels. Flatten or remove it."

REPEATED_KEY = object()
"""Stands for the value of a key that JSON gave twice, until the error can name the row."""

Records = Iterator[tuple[Any, str]]
"""What a reader yields: each unchecked row, with the place to name in a message."""

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class DataRow:
    """One row of a source, before any column is recognised."""

    values: dict[str, Any]
    index: int
    """The index among the source's data rows, counted from 0 and before any slice."""
    where: str
    """The place to name in a message, such as `train.csv, line 7`."""


class WrittenFloat(float):
    """A number that remembers its spelling, so that an answer written 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


class ClassIndex(int):
    """A `ClassLabel` of `datasets`. As an answer it is its name, and as a column its number."""

    name: str

    @classmethod
    def among(cls, names: Sequence[str], index: int) -> "ClassIndex":
        label = cls(index)
        label.name = names[index] if 0 <= index < len(names) else ""  # Test splits hide their labels as -1.
        return label


def plain(value: Any) -> Any:
    """A copy of `value` with built-in numbers, because serialisers refuse subclasses."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, WrittenFloat):
        return float(value)
    if isinstance(value, ClassIndex):
        return int(value)
    return value


def checked_row(values: Any, index: int, where: str) -> DataRow:
    if type(values) is dict and _is_flat_and_small(values):
        return DataRow(values, index, where)
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise TreadleError(f'{where}: a row must be an object such as {{"prompt": "..."}}, not {values!r:.60}.')
    check_value(values, where)
    return DataRow(values, index, where)


def _is_flat_and_small(values: dict[Any, Any]) -> bool:
    """Whether a row holds only valid text and integers. That usual kind is passed without a call for each value."""
    size = 1
    for key, value in values.items():
        if type(key) is not str or not key.isascii():
            return False
        if type(value) is str and (value.isascii() or not _SURROGATE.search(value)):
            size += len(key) + len(value)
        elif type(value) is int:
            size += len(key) + 1
        else:
            return False
    return size <= MAX_ROW_SIZE


def check_value(value: Any, where: str) -> None:
    """Refuses a value that is too large, too deep, ambiguous or not valid Unicode."""
    if _measure(value, where, depth=1) > MAX_ROW_SIZE:
        raise TreadleError(f"{where}: {TOO_LARGE}")


def _measure(value: Any, where: str, depth: int) -> int:
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise TreadleError(
                f"{where}: the text holds a lone surrogate, {half[0]!a}, which is half of a character such as an "
                "emoji. Remove it or restore the other half."
            )
        return len(value)
    if not isinstance(value, (dict, list, tuple)):
        return len(value) if isinstance(value, bytes) else 1
    if depth > MAX_DEPTH:
        raise TreadleError(f"{where}: {TOO_DEEP}")
    if not isinstance(value, dict):
        return 1 + sum(_measure(item, where, depth + 1) for item in value)
    size = 1
    for key, item in value.items():
        if item is REPEATED_KEY:
            raise TreadleError(f"{where}: the key {key!r} appears twice in one object. Remove or rename one.")
        size += len(key) if type(key) is str and key.isascii() else _measure(key, where, depth)  # Spares a call.
        size += _measure(item, where, depth + 1)
    return size
