"""Chooses the reader for a file, and the files of a folder."""

import difflib
import gzip
import re
import zlib
from collections.abc import Iterator, Set
from functools import partial
from pathlib import Path
from typing import Any

from treadle.data.readers.csv_rows import read_csv
from treadle.data.readers.decoding import EXPORT_SPREADSHEET, read_blocks
from treadle.data.readers.json_rows import parse_cell, read_json
from treadle.data.readers.layouts import check_shards, data_files, format_of, group_by_split
from treadle.data.rows import Records
from treadle.errors import TreadleError

_TEXT_READERS = {
    ".jsonl": partial(read_json, may_wrap=False),
    ".ndjson": partial(read_json, may_wrap=False),
    ".json": partial(read_json, may_wrap=True),
    ".csv": partial(read_csv, usual_separator=","),
    ".tsv": partial(read_csv, usual_separator="\t"),
}
_SPREADSHEETS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
_EXTENSIONS = "Data files end in .jsonl, .json, .csv, .tsv, .parquet or .arrow."


def read_path(path: Path, expected: Set[str], encoding: str | None) -> Records:
    if not path.exists():
        raise TreadleError(f"There is no file or folder {path}. {_advice_for_missing(path)}")
    for file in _folder_files(path) if path.is_dir() else [path]:
        yield from _read_file(file, expected, encoding)


def _read_file(path: Path, expected: Set[str], encoding: str | None) -> Records:
    name = str(path)
    extension = format_of(path.name)
    if extension in _TEXT_READERS:
        return _TEXT_READERS[extension](_blocks(path, name, encoding, whole=extension == ".json"), name, expected)
    if extension is not None:
        from treadle.data.readers.arrow_rows import read_arrow

        return read_arrow(path, name)
    if path.suffix.lower() in _SPREADSHEETS:
        raise TreadleError(f"{name} is a spreadsheet workbook. {EXPORT_SPREADSHEET}")
    if path.suffix == ".py":
        raise TreadleError(f"{name} is Python code. Name the function that gives the rows: {name}:function.")
    raise TreadleError(f"{name} is not in a known format. {_EXTENSIONS} Rename or convert it.")


def _blocks(path: Path, name: str, encoding: str | None, *, whole: bool) -> Iterator[str]:
    try:
        file: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
        with file:
            yield from read_blocks(file, name, encoding, whole=whole)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TreadleError(f"{name} is not a whole gzip file ({error}). Export or download it again.") from error


def _folder_files(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(str(state.parent) for state in folder.glob("*/state.json"))
        raise TreadleError(f"{folder} holds a folder for each split. Name one of: {', '.join(splits)}.")
    state = folder / "state.json"
    if state.is_file():  # save_to_disk lists its shards, because cache files may lie beside them.
        match parse_cell("".join(_blocks(state, str(state), None, whole=True)), str(state)):
            case {"_data_files": list(shards)}:
                return [folder / shard["filename"] for shard in shards]
    names = data_files(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if not names:
        raise TreadleError(f"{folder} holds no data files. {_EXTENSIONS}")
    if len(group_by_split(names)) > 1 or len(set(map(format_of, names))) > 1:
        raise TreadleError(
            f"{folder} mixes splits or formats ({', '.join(names):.200}). "
            "Name one file, or a folder that holds only the shards of one split."
        )
    check_shards(names, str(folder))
    return [folder / name for name in names]


def _advice_for_missing(path: Path) -> str:
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    advice = [f"Did you mean {path.with_name(n)}?" for n in difflib.get_close_matches(path.name, neighbours, n=1)]
    hub_name = "/".join(path.parts[-2:])
    if format_of(path.name) is None and re.fullmatch(r"[\w.-]+/[\w.:-]+", hub_name):
        split = "" if ":" in hub_name else ":train"
        advice.append(f"A hub data set is written hf:owner/name[:config]:split, as in hf:{hub_name}{split}.")
    return " ".join(advice) or "Check the path."
