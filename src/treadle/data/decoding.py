"""Turns the bytes of a text file into text, however it was saved."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import IO

from treadle.data.rows import MAX_ROW_SIZE, TOO_LARGE
from treadle.errors import TreadleError
from treadle.runtime.host_memory import free_host_memory

log = logging.getLogger(__name__)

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
# Western text has an accent here and there; in Cyrillic or Asian code pages whole words are high bytes.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}")


def read_blocks(file: IO[bytes], name: str, *, whole: bool = False) -> Iterator[str]:
    """The file's text in blocks of whole lines. A JSON array, or text in wide characters, is one block."""
    data, line = file.read(BLOCK_BYTES), 1
    wide = not json.detect_encoding(data).startswith("utf-8")
    if whole or wide or re.match(rb"(\xef\xbb\xbf)?\s*\[", data) or b"\r" in data.partition(b"\n")[0][:-1]:
        yield decode(_all_of([data], iter(lambda: file.read(BLOCK_BYTES), b""), name), name)
        return
    is_utf8: set[bool] = set()
    while data:
        rest = b"" if data.endswith(b"\n") else file.readline(LONGEST_LINE)
        if len(rest) == LONGEST_LINE:
            line += data.count(b"\n")
            raise TreadleError(f"{name}, line {line}: {TOO_LARGE}")
        text = decode(data := data + rest, name, line)
        if not data.isascii():
            is_utf8.add(not data.decode("utf-8", "ignore").isascii())
        if len(is_utf8) > 1:
            raise TreadleError(f"{name} is partly in UTF-8, and changes after line {line}. Save it all as UTF-8 text.")
        yield text
        data, line = file.read(BLOCK_BYTES), line + text.count("\n")


def _all_of(chunks: list[bytes], more: Iterable[bytes], name: str) -> bytes:
    most = max(free_host_memory() // PARSED_GROWTH, BLOCK_BYTES)
    for chunk in more:
        chunks.append(chunk)
        if sum(map(len, chunks)) > most:
            raise TreadleError(
                f"{name} has to be read whole, and is over the {most / 2**20:,.0f} MiB that free memory allows. "
                "Save it as JSON lines in UTF-8, or as Parquet, of which a slice such as @[:1000] reads only the start."
            )
    return b"".join(chunks)


def decode(data: bytes, name: str, first_line: int = 1) -> str:
    """The file's text, with no byte-order mark and with every line end as a line feed."""
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise TreadleError(f"{name} is {kind}")
    # By a byte-order mark, or by the zero bytes of wide text that begins in ASCII, as any data file does.
    encoding = json.detect_encoding(data).removesuffix("-sig") if first_line == 1 else "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or not _is_windows_1252(data):
            line = data[: error.start].decode(encoding, "replace").count("\n") + first_line
            raise TreadleError(
                f"{name}, line {line}: the bytes are not valid {encoding.upper()}. The file is binary, damaged or in "
                "another encoding. Save it as UTF-8 text."
            ) from error
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If letters look wrong, save it as UTF-8.", name)
        text = data.decode("cp1252")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + first_line
        raise TreadleError(f"{name}, line {line}: found a NUL byte. The file is binary or damaged; export it again.")
    return text


def _is_windows_1252(data: bytes) -> bool:
    holds_some_utf8 = not data.decode("utf-8", "ignore").isascii()
    return not holds_some_utf8 and b"\0" not in data and not _NOT_WESTERN.search(data)
