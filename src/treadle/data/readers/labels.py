"""The names of class labels, which `datasets` keeps apart from the rows."""

from collections.abc import Mapping
from typing import Any

from treadle.data.rows import ClassIndex

Labels = Mapping[str, list[str]]
"""Each labelled column's names."""


def labels_in_features(features: Mapping[str, Any]) -> Labels:
    """The names of class labels, from features as an Arrow or Parquet file stores them."""
    inner = {column: kind.get("feature", kind) for column, kind in features.items() if isinstance(kind, dict)}
    return {
        column: kind["names"]
        for column, kind in inner.items()
        if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
    }


def labelled(row: Any, labels: Labels) -> Any:
    def named(value: Any, names: list[str]) -> Any:
        if isinstance(value, list):
            return [named(item, names) for item in value]
        return ClassIndex.among(names, value) if type(value) is int else value

    if not labels or not isinstance(row, dict):
        return row
    return {column: named(value, labels[column]) if column in labels else value for column, value in row.items()}
