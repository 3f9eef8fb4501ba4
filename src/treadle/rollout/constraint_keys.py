"""The keys `choices`, `json_schema` and `pattern`, which `[rollout]`, a mix's source and an evaluation set share."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator

from treadle.data.constraints import choices_in, schema_in
from treadle.errors import suggest

CONSTRAINT_KEYS = ("choices", "json_schema", "pattern")


def _choices(value: Any) -> Any:
    if isinstance(value, str) and value in ("true", "false"):  # From a flag.
        return value == "true"
    is_name = isinstance(value, str) and value.strip() and not value.startswith("[")
    return value if is_name or value is None or isinstance(value, bool) else choices_in(value)


def _json_schema(value: Any) -> Any:
    if value is False or value == "false":
        return False
    is_name = isinstance(value, str) and value.strip() and not value.lstrip().startswith("{")
    return value if is_name or value is None else schema_in(value)


def _pattern(value: Any) -> Any:
    if value is False or value == "false":
        return False
    if value is not None and not (isinstance(value, str) and value):
        raise ValueError(f"it must be a regular expression, and is {json.dumps(value, default=str):.80}")
    return value


Choices = Annotated[tuple[str, ...] | str | bool | None, BeforeValidator(_choices)]
JsonSchema = Annotated[dict[str, Any] | str | Literal[False] | None, BeforeValidator(_json_schema)]
Pattern = Annotated[str | Literal[False] | None, BeforeValidator(_pattern)]


class ConstraintSetting(NamedTuple):
    """The one constraint key that a table sets."""

    table: str
    """Such as `rollout` or `mix.NAME`."""
    kind: str
    value: Any

    @property
    def key(self) -> str:
        return f"{self.table}.{self.kind}"

    @property
    def file(self) -> str | None:
        is_file = self.kind == "json_schema" and isinstance(self.value, str) and self.value.lower().endswith(".json")
        return self.value if is_file else None

    @property
    def column(self) -> str | None:
        return self.value if self.kind != "pattern" and isinstance(self.value, str) and not self.file else None


def constraint_in(tables: Mapping[str, Mapping[str, Any]]) -> ConstraintSetting | None:
    """The constraint of the first table that sets any of the keys. A table that sets only `false` has none."""
    for name, table in tables.items():
        given = {kind: table[kind] for kind in CONSTRAINT_KEYS if table.get(kind) is not None}
        for kind, value in given.items():
            if value is not False:
                return ConstraintSetting(name, kind, value)
        if given:
            return None
    return None


def check_one_constraint(table: Mapping[str, Any]) -> None:
    chosen = [kind for kind in CONSTRAINT_KEYS if table.get(kind) is not None and table[kind] is not False]
    if len(chosen) > 1:
        raise ValueError(f"{' and '.join(chosen)} cannot be used together. Leave one out, or set it to false")


def _table(table: dict[str, Any]) -> dict[str, Any]:
    readers = {"choices": _choices, "json_schema": _json_schema, "pattern": _pattern}
    if unknown := [key for key in table if key not in readers]:
        raise ValueError(f"unknown key {unknown[0]!r}. {suggest(unknown[0], readers).removesuffix('.')}")
    read = {key: readers[key](value) for key, value in table.items()}
    check_one_constraint(read)
    return read


ConstraintTable = Annotated[dict[str, Any], AfterValidator(_table)]
