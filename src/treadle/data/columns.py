"""The names that columns usually have, and how a row's column is found by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from treadle.data.rows import DataRow
from treadle.errors import TreadleError, suggest

_USUAL_PROMPTS = ("prompt", "question", "problem", "messages", "instruction", "input")
PROMPTS = (*_USUAL_PROMPTS, "conversations", "conversation", "request.messages", "body.messages", "query")
"""Best first."""
TOOLS = ("tools", "functions", "request.tools", "body.tools")
FINAL_ANSWERS = ("final_answer", "expected_answer", "gold_answer", "correct_answer", "reference_answer")
LOGGED = ("response.choices.0.message", "response.body.choices.0.message")
CHAT_NAMES = frozenset({"messages", "conversations", "conversation", "request.messages", "body.messages"})
ROLE_NAMES = frozenset(
    {*_USUAL_PROMPTS, "answer", "reward_model.ground_truth", "ground_truth", "label", "solution", "output"}
)
"""The names that TRL and verl give to a prompt and its answer."""
USUAL_NAMES = ROLE_NAMES | {"reward_model", "completion", "conversations", "conversation", "query"}


@dataclass(slots=True)
class Cell:
    """A value found in a row, with the name of its column."""

    column: str
    """Its key as the row spells it, or its dotted path when it is nested."""
    value: Any


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """The form in which column names are compared: "Ground Truth " equals "ground_truth"."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find(row: DataRow, name: str) -> Cell | None:
    """The value under a column name or dotted path. Only an unusual name may tell `x` from `X`."""
    return _find(row.values, name, row.where)


def _find(values: Any, name: str, where: str) -> Cell | None:
    if isinstance(values, list):
        values = {str(index): item for index, item in enumerate(values)}
    if not isinstance(values, dict):
        return None
    keys = _spellings(name, tuple(values))
    if len(keys) > 1 and (name not in keys or fold(name) in USUAL_NAMES):
        raise TreadleError(f"{where}: the columns {keys[0]!r} and {keys[1]!r} have the same name. Rename one.")
    if keys:
        key = name if name in keys else keys[0]
        return Cell(key, values[key])
    head, _, rest = name.partition(".")
    outer = _find(values, head, where) if rest else None
    inner = outer and _find(outer.value, rest, where)
    return Cell(f"{outer.column}.{inner.column}", inner.value) if outer and inner else None


@lru_cache(maxsize=4096)
def _spellings(name: str, keys: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if isinstance(key, str) and fold(key) == fold(name))


def recognise(rows: Sequence[DataRow], usual: Sequence[str]) -> tuple[list[str], list[str]]:
    """The `usual` names to read, and those passed over because some row also has an earlier one.

    A name that is passed over is never read, so a row that lacks its answer cannot borrow its label.
    """
    present = set()
    passed_over = set()
    for row in rows:
        names = [name for name in usual if find(row, name)]
        present.update(names)
        passed_over.update(names[1:])
    return [name for name in usual if name in present - passed_over], [name for name in usual if name in passed_over]


def require(rows: Sequence[DataRow], name: str, setting: str) -> list[str]:
    """The name that the user chose, once some row is seen to have it."""
    if not any(find(row, name) for row in rows):
        known = {path for row in rows for path in _paths(row.values)}
        raise TreadleError(
            f"{rows[0].where}: there is no column {name!r}, which {setting} names. {suggest(name, known)}"
        )
    return [name]


def one_of_each_shape(rows: Sequence[DataRow]) -> list[DataRow]:
    """The first row with each set of columns: all that `recognise` needs to see."""
    shapes: dict[tuple[str, ...], DataRow] = {}
    for row in rows:
        nested = dict in map(type, row.values.values())
        shapes.setdefault(tuple(_paths(row.values) if nested else row.values), row)
    return list(shapes.values())


def _paths(values: dict[str, Any]) -> list[str]:
    """Each column, and the keys directly inside it."""
    return [*values, *(f"{key}.{inner}" for key, value in values.items() if isinstance(value, dict) for inner in value)]
