"""Reads JSON and JSON lines. Each row is parsed alone, so none borrows keys or types from another."""

import ast
import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Set
from itertools import chain, islice
from typing import Any

from treadle.data.columns import fold
from treadle.data.readers.decoding import LONGEST_LINE
from treadle.data.rows import REPEATED_KEY, TOO_DEEP, TOO_LARGE, Records, WrittenFloat, check_value
from treadle.errors import TreadleError

# Joining files leaves byte-order marks between rows.
_VALUE_START = re.compile(r"[^\s\ufeff]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        values.update((key, REPEATED_KEY) for key, count in Counter(key for key, _ in pairs).items() if count > 1)
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=WrittenFloat)


def read_json(blocks: Iterator[str], name: str, expected: Set[str], *, may_wrap: bool) -> Records:
    """Rows that follow one another, or fill one array, or if `may_wrap` one array inside an object."""
    values = _values(blocks, name)
    first = list(islice(values, 2))
    document = first[0][0] if len(first) == 1 else None
    if may_wrap and isinstance(document, dict) and expected.isdisjoint(map(fold, document)):
        document = _wrapped_rows(document, name)
    if isinstance(document, list):
        return ((row, f"{name}, row {number}") for number, row in enumerate(document, 1))
    return chain(first, values)


def parse_cell(text: str, where: str) -> Any:
    """The JSON that a text value holds."""
    try:
        value = _DECODER.decode(text)
    except RecursionError as error:
        raise TreadleError(f"{where}: {TOO_DEEP}") from error
    except ValueError as error:
        try:
            value = ast.literal_eval(text.strip())  # As pandas writes a list into a CSV.
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            message = f"{where}: not valid JSON ({error}). Write it as a JSON list, in double quotes."
            raise TreadleError(message) from error
    check_value(value, where)
    return value


def _values(blocks: Iterator[str], name: str) -> Records:
    text = ""
    line = 1
    start = 0
    end = 0
    while True:
        found = _VALUE_START.search(text, end)
        if not found:
            line += text.count("\n", start)
            start = 0
            end = 0
            text = next(blocks, "")
            if not text:
                return
            continue
        line += text.count("\n", start, found.start())
        start = found.start()
        where = f"{name}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError as error:
            raise TreadleError(f"{where}: {TOO_DEEP}") from error
        except json.JSONDecodeError as error:
            more = "" if _VALUE_START.search(text, error.pos) else next(blocks, "")
            if more:  # The row goes on in the next block.
                if len(text) - start > LONGEST_LINE:
                    raise TreadleError(f"{where}: {TOO_LARGE}") from error
                text = text[start:] + more
                start = 0
                end = 0
                continue
            line += text.count("\n", start, error.pos)
            near = text[max(start, error.pos - 20) : error.pos + 20]
            raise TreadleError(
                f"{where}: not valid JSON. {error.msg.removesuffix(' at')} at line {line}, column "
                f"{error.colno}, near {near!r}. Look for a missing bracket or quote, a stray comma or a comment."
            ) from error
        except ValueError as error:
            raise TreadleError(f"{where}: a number has too many digits to read. Put it in quotes.") from error
        yield value, where


def _wrapped_rows(document: dict[str, Any], name: str) -> list[Any] | None:
    keys = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(keys) > 1:
        raise TreadleError(f"{name} holds several lists of rows ({', '.join(keys)}). Save each as its own file.")
    return document[keys[0]] if keys else None


def unpacked(value: Any) -> Any:
    """The list or object that a text spells, since a CSV file holds them so. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(TreadleError):
            parsed = parse_cell(value, "")
            return parsed if isinstance(parsed, list | dict) else value
    return value
