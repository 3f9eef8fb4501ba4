"""Rows that are given from Python: a list of dicts, a `datasets.Dataset`, a DataFrame or a function."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias

from treadle.data.rows import ClassIndex, Records
from treadle.usercode.plugins import KEEPS_OBJECTS, Given, text_or_object


def given_rows(value: Any) -> Given:
    if isinstance(value, Mapping):
        keys = reprlib.repr(list(value))
        raise ValueError(f"give rows, not a mapping with the keys {keys}. Of a DatasetDict, choose one split")
    if isinstance(value, bytes) or not (isinstance(value, Iterable) or callable(value) or hasattr(value, "to_dicts")):
        raise ValueError(f"give a file's name, a list of dicts, a Dataset or a DataFrame, not {reprlib.repr(value)}")
    return Given.of(list(value) if isinstance(value, Iterator) else value)  # They may be read more than once.


DataSource: TypeAlias = Annotated[str, text_or_object(given_rows), KEEPS_OBJECTS]


def read_given(rows: Any) -> Records:
    name = f"The {type(rows).__name__} of rows"
    features = getattr(rows, "features", None)
    features = features if isinstance(features, Mapping) else {}
    labels = {key: kind.names for key, kind in features.items() if hasattr(kind, "int2str")}
    if hasattr(type(rows), "to_dicts"):  # polars
        rows = rows.to_dicts()
    elif hasattr(type(rows), "iterrows"):  # pandas, which writes NaN or NA for an empty cell
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    for index, row in enumerate(rows):
        row = _built_in(row)
        for key in labels:
            if isinstance(row, dict) and isinstance(row.get(key), int):
                row[key] = ClassIndex.among(labels[key], row[key])
        yield row, f"{name}, index {index}"


def _built_in(value: Any) -> Any:
    """A copy without NumPy's types, as a file of the same rows would give it."""
    if isinstance(value, Mapping):
        return {key: _built_in(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_built_in(item) for item in value] if isinstance(value, list | tuple) else value
