"""Reads Parquet and Arrow files, and undoes what columnar storage does to rows. Import it only when needed."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from treadle.data.readers.json_rows import parse_cell
from treadle.data.readers.labels import Labels, labelled, labels_in_features
from treadle.data.rows import Records
from treadle.errors import TreadleError


def read_arrow(path: Path, name: str) -> Records:
    try:
        yield from read_batches(_batches(path), name)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise TreadleError(
            f"{name} cannot be read as {path.suffix[1:].title()}: {str(error).strip().rstrip('.')}. "
            "Check its extension, or export or download it again."
        ) from error


def read_batches(batches: Iterable[pa.RecordBatch], name: str) -> Records:
    number = 0
    for batch in batches:
        restore = _struct_restorer(batch.schema, name)
        labels = _labels(batch.schema)
        for values in batch.to_pylist():
            number += 1
            where = f"{name}, row {number}"
            yield labelled(restore(values, where), labels), where


def _labels(schema: pa.Schema) -> Labels:
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return labels_in_features(stored.get("info", {}).get("features") or {})


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        magic = file.read(6)
        file.seek(0)
        if path.suffix.lower() == ".parquet":
            yield from pq.ParquetFile(file).iter_batches(batch_size=4096)
        elif magic == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


_Restorer = Callable[[Any, str], Any]
"""Takes a stored value that is not null, and its place; returns the value as it was written."""


def _struct_restorer(fields: Iterable[pa.Field], name: str) -> _Restorer:
    restorers: dict[str, _Restorer] = {}
    for field in fields:
        if field.name in restorers:
            raise TreadleError(f"{name}: two columns are named {field.name!r}. Rename one.")
        restorers[field.name] = _restorer(field.type, name)
    # A struct has the keys of all rows, and pads with null those that a row never had.
    return lambda struct, where: {key: restorers[key](item, where) for key, item in struct.items() if item is not None}


def _restorer(kind: pa.DataType, name: str) -> _Restorer:
    if pa.types.is_struct(kind):
        return _struct_restorer(kind, name)
    if pa.types.is_map(kind):
        inner = _restorer(kind.item_type, name)
        return lambda pairs, where: {key: None if item is None else inner(item, where) for key, item in pairs}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = _restorer(kind.value_type, name)
        return lambda items, where: [None if item is None else inner(item, where) for item in items]
    if getattr(kind, "extension_name", None) == "arrow.json":  # How `datasets` keeps values of mixed types.
        return _mixed_value
    if pa.types.is_float32(kind):  # Widening alone would turn 0.1 into 0.10000000149.
        return lambda number, _: float(str(np.float32(number)))
    return lambda value, _: value


def _mixed_value(text: str, where: str) -> Any:
    """A value of a mixed column. `datasets` leaves text unquoted if it looks like a number, as 007 does."""
    try:
        return parse_cell(text, where)
    except TreadleError:
        if text.lstrip().startswith(("[", "{")):
            raise
        return text
