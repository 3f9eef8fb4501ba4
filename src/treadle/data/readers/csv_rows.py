"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import chain, islice

from treadle.data.columns import fold
from treadle.data.rows import MAX_ROW_SIZE, TOO_LARGE, DataRow, Records
from treadle.errors import TreadleError

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\1*\n', re.IGNORECASE)
_HEADER_SEARCH_ROWS = 30


@dataclass(frozen=True)
class _Header:
    """One way to read the top of a file."""

    separator: str
    line: int
    names: list[str]
    known: int
    """How many of the names were expected."""

    @property
    def merit(self) -> tuple[int, int, int]:
        return self.known, -self.line, sum(map(bool, self.names))


def read_csv(blocks: Iterator[str], name: str, expected: Set[str], *, usual_separator: str) -> Records:
    """The rows below the header, which is known by the `expected` column names."""
    text = next(blocks, "")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    separators = usual_separator + _SEPARATORS.replace(usual_separator, "")
    if declared := _SEPARATOR_LINE.match(text):
        separators = declared[1]
        text = "\n" + text[declared.end() :]
    if not text.strip(separators + " \n"):
        return
    header = _find_header(text, name, separators, expected)
    columns = _column_names(header, name)
    table = text.split("\n", header.line - 1)[-1]
    # Spaces after separators belong to the cells, unless the header shows that they are the file's style.
    padded = table.partition("\n")[0].count(header.separator + " ") >= max(1, len(columns) - 1)
    for line, cells in islice(_parse(chain([table], blocks), name, header.separator, padded, header.line), 1, None):
        where = f"{name}, line {line}"
        if len(cells) < len(columns) or any(map(str.strip, cells[len(columns) :])):
            raise TreadleError(
                f"{where}: the row has {len(cells)} cell(s), but the header on line {header.line} has {len(columns)} "
                f"({', '.join(columns):.200}). Give each column one cell, and put double quotes around text that "
                f"holds {header.separator!r} or a line break."
            )
        if len(columns) > 1 and cells == header.names:
            raise TreadleError(f"{where}: the header appears again, as when files are joined. Remove this line.")
        yield dict(zip(columns, cells, strict=False)), where


def check_no_totals(last: DataRow) -> None:
    """Refuses a table's last row if it looks like the one that a spreadsheet adds."""
    if fold(next(iter(last.values.values()))).rstrip(":") in ("total", "totals", "grand_total"):
        raise TreadleError(
            f"{last.where} looks like a row of totals. End the source in @[:-1] to leave it out, or in @[:] to keep it."
        )


def _parse(
    blocks: Iterable[str], name: str, separator: str, padded: bool, first_line: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line where it starts."""
    reader = csv.reader(
        chain.from_iterable(map(io.StringIO, blocks)), delimiter=separator, skipinitialspace=padded, strict=True
    )
    line = first_line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        bad_quotes = "a quoted cell does not end properly. Put the whole cell in quotes and double each quote inside."
        raise TreadleError(f"{name}, line {line}: {TOO_LARGE if 'limit' in str(error) else bad_quotes}") from error


def _find_header(text: str, name: str, separators: str, expected: Set[str]) -> _Header:
    headers = [header for separator in separators for header in _possible_headers(text, separator, expected)]
    if not headers:
        raise TreadleError(f"{name} has no readable header. Name the columns in the first row, and check its quotes.")
    best = max(headers, key=lambda header: header.merit)
    for rival in headers:
        if rival.merit == best.merit and len(rival.names) > 1 and len(best.names) > 1 and rival is not best:
            raise TreadleError(
                f"{name}, line {best.line}: the columns could be separated by {best.separator!r} or by "
                f"{rival.separator!r}. Say which in a first line such as sep={best.separator}"
            )
    return best


def _possible_headers(text: str, separator: str, expected: Set[str]) -> Iterator[_Header]:
    """Rows that are wider than all above them, so that a title can be skipped but data cannot."""
    widest = 0
    # A wrong separator may fail to parse. If the right one does, reading the rows reports it.
    with contextlib.suppress(TreadleError):
        for line, cells in islice(_parse([text], "", separator, padded=True), _HEADER_SEARCH_ROWS):
            names = [cell.strip() for cell in cells]
            known = sum(fold(name) in expected for name in names)
            width = sum(map(bool, names))
            is_comment = names[0].startswith("#") and not known
            if width > widest and not is_comment:
                widest = width
                yield _Header(separator, line, names, known)


def _column_names(header: _Header, name: str) -> list[str]:
    """Unnamed columns at the end are dropped. Others, such as the index that pandas writes, get a number."""
    width = max(number for number, column in enumerate(header.names, 1) if column)
    columns = [column or f"column {number}" for number, column in enumerate(header.names[:width], 1)]
    seen = set()
    for column in columns:
        if column in seen:
            raise TreadleError(f"{name}, line {header.line}: two columns are named {column!r}. Rename one.")
        seen.add(column)
    return columns
