"""The bases of request bodies. Refusing a body costs no more than taking one of the same size."""

from typing import Any

from pydantic import BaseModel, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema

from treadle.types.settings import Settings

MOST_FIELDS = 256


def _stop_at_first_fault(node: Any) -> None:
    if isinstance(node, dict):
        if node.get("type") in ("list", "tuple", "dict"):
            node["fail_fast"] = True
        node = [value for key, value in node.items() if key not in ("default", "metadata", "serialization")]
    for child in node if isinstance(node, list | tuple) else ():
        _stop_at_first_fault(child)


class Shape(BaseModel):
    """A body whose lists stop at their first fault. Pydantic would describe every one, at a kilobyte each."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_fault(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and len(fields) > MOST_FIELDS:
            raise ValueError(f"an object can have {MOST_FIELDS} fields, and this has {len(fields)}")
        return fields


class StrictShape(Shape, Settings):
    """A body that refuses fields that it does not know."""
