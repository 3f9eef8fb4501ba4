"""The dotted keys of a config class, and their annotations."""

import typing
from collections.abc import Iterator
from enum import Enum

from pydantic import BaseModel
from pydantic.fields import FieldInfo


def config_keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, a section's own after those of the level above."""
    sections = {name: section for name, field in model.model_fields.items() if (section := _section(field))}
    yield from ((prefix + name, field) for name, field in model.model_fields.items() if name not in sections)
    for name, section in sections.items():
        yield from config_keys(section, f"{prefix}{name}.")


def keys_with(model: type[BaseModel], *marks: Enum, prefix: str = "") -> Iterator[str]:
    """The keys that have any of these annotations, on themselves or on a section above."""
    for name, field in model.model_fields.items():
        marked, section = any(mark in field.metadata for mark in marks), _section(field)
        if section and marked:
            yield from (key for key, _ in config_keys(section, f"{prefix}{name}."))
        elif section:
            yield from keys_with(section, *marks, prefix=f"{prefix}{name}.")
        elif marked:
            yield prefix + name


def _section(field: FieldInfo) -> type[BaseModel] | None:
    kinds = typing.get_args(field.annotation) or (field.annotation,)
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
