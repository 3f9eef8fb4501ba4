"""Reads choices and JSON schemas, as a config or a row's column gives them. A CSV file holds them as text."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from treadle.data.answers import answer_text
from treadle.data.columns import find
from treadle.data.rows import DataRow
from treadle.errors import TreadleError, suggest
from treadle.types import Task


def choices_in(value: Any) -> tuple[str, ...]:
    """The distinct texts of a list, or of a list that JSON or Python has written. Raises ValueError."""
    items = _parsed(value)
    if not isinstance(items, list | tuple):
        raise ValueError(f'choices must be a list, such as ["yes", "no"], and not {value!r:.80}')
    if not items:
        raise ValueError("the list of choices is empty")
    for item in items:
        if not isinstance(item, str | int | float) or not answer_text(item).strip():
            raise ValueError(f"a choice must be a number or text that is not blank, and one is {item!r:.80}")
    choices = tuple(dict.fromkeys(map(answer_text, items)))
    "".join(choices).encode()  # A lone surrogate is a ValueError.
    return choices


def schema_in(value: Any) -> dict[str, Any]:
    """A JSON schema from a table or its text. Raises ValueError."""
    schema = _parsed(value)
    if not isinstance(schema, Mapping):
        raise ValueError(f'a schema must be a JSON object, such as {{"type": "integer"}}, and not {value!r:.80}')
    try:
        return json.loads(json.dumps(dict(schema), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from error


def column_of(task: Task, name: str, key: str) -> Any:
    """The row's value in the column that the config's `key` names."""
    values = {"answer": task.answer, **(task.written or {}), **task.columns}
    cell = find(DataRow(values, task.row, task.where), name)
    if cell is None:
        raise TreadleError(f"{task.where}: there is no column {name!r}, which {key} names. {suggest(name, values)}")
    return cell.value


def _parsed(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays, from a DataFrame.
        return value.tolist()
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            return parse(value.strip())
    return value
