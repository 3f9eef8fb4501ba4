"""Turns the bytes of a text file into blocks of text."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from treadle.data.rows import MAX_ROW_SIZE, TOO_LARGE
from treadle.errors import TreadleError
from treadle.runtime.host_memory import free_host_memory

EXPORT_SPREADSHEET = 'Save the sheet as "CSV UTF-8".'

BLOCK_BYTES = 2**24
LONGEST_LINE = 6 * MAX_ROW_SIZE
"""JSON may spell a character in six bytes."""
PARSED_GROWTH = 12
"""Text and its parsed rows together take up to this many times the file's bytes."""

_NOT_TEXT = {
    b"PK\x03\x04": f"an Excel workbook or a zip archive. {EXPORT_SPREADSHEET} Unpack an archive first.",
    b"\xd0\xcf\x11\xe0": f"an Excel workbook. {EXPORT_SPREADSHEET}",
    b"PAR1\x15": "a Parquet file. Give it the extension .parquet.",
    b"\x1f\x8b": "compressed with gzip. Unpack it, or add .gz to its name.",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the data.",
}
_NAME_THE_ENCODING = (
    "Save the file as UTF-8, or name its code page in data.encoding (for `treadle data` and `score`, --encoding): "
    '"cp1252" for Western Windows, "cp1250" for Central European, "cp1251" for Cyrillic, "gbk", "shift_jis" and so on.'
)


def checked_encoding(name: str) -> str:
    """Raises ValueError unless Python has a text encoding of this name."""
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'{name!r:.40} is no encoding that Python knows, as it does "cp1250" or "gbk"') from None
    return name


def read_blocks(file: Any, name: str, code_page: str | None = None, *, whole: bool = False) -> Iterator[str]:
    """A binary file's text in blocks of whole lines, which end in line feeds. A JSON array is one block.

    `code_page` is for a file that is not Unicode, so that a run's sources need not all have one encoding.
    """
    buffered = io.BufferedReader(file)
    start = buffered.peek()
    # By a byte-order mark, or by the zero bytes of wide text that begins in ASCII, as any data file does.
    unicode = json.detect_encoding(start)
    # Bytes that do not fit come through as surrogates, so that an error can name their line.
    reader = io.TextIOWrapper(buffered, unicode, "surrogateescape")
    line = 1
    try:
        for magic, kind in _NOT_TEXT.items():
            if start.startswith(magic):
                raise TreadleError(f"{name} is {kind}")
        while text := reader.read(BLOCK_BYTES):
            if line == 1 and (whole or re.match(r"\s*\[", text)):
                text = _joined(chain([text], iter(lambda: reader.read(BLOCK_BYTES), "")), name)
            rest = "" if text.endswith("\n") else reader.readline(LONGEST_LINE)
            if len(rest) == LONGEST_LINE:
                line += text.count("\n")
                raise TreadleError(f"{name}, line {line}: {TOO_LARGE}")
            text = _checked(text + rest, name, line, unicode, code_page)
            yield text
            line += text.count("\n")
    except UnicodeDecodeError as error:
        raise TreadleError(f"{name} is not valid {unicode.upper()}. It is damaged; export it again.") from error
    finally:
        if not file.closed:
            reader.detach().detach()  # The file is the caller's to close.


def _checked(text: str, name: str, first_line: int, unicode: str, code_page: str | None) -> str:
    def place(position: int) -> str:
        line = first_line + text.count("\n", 0, position)
        return f"{name}, line {line}"

    misfit = _first_misfit(text)
    if code_page and unicode == "utf-8" and misfit is not None:
        unicode = code_page
        text = text.encode("utf-8", "surrogateescape").decode(code_page, "surrogateescape")
        misfit = _first_misfit(text)
    position = text.find("\0")
    if position >= 0:
        raise TreadleError(f"{place(position)}: found a NUL byte. The file is binary or damaged; export it again.")
    if misfit is not None:
        encoding = unicode.removesuffix("-sig").upper()
        raise TreadleError(f"{place(misfit)}: the bytes are not valid {encoding}. {_NAME_THE_ENCODING}")
    return text


def _first_misfit(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _joined(blocks: Iterable[str], name: str) -> str:
    most = max(free_host_memory() // PARSED_GROWTH, BLOCK_BYTES)
    gathered: list[str] = []
    for block in blocks:
        gathered.append(block)
        if sum(map(len, gathered)) > most:
            raise TreadleError(
                f"{name} has to be read whole, and is over the {most / 2**20:,.0f} MiB that free memory allows. "
                "Save it as JSON lines, or as Parquet, of which a slice such as @[:1000] reads only the start."
            )
    return "".join(gathered)
