"""A row's answer as text."""

import json
import math
from decimal import Decimal
from typing import Any

from treadle.data.columns import Cell
from treadle.data.rows import ClassIndex, WrittenFloat


def answer_text(value: Any) -> str:
    """A row's answer as text. Numbers keep their spelling; those stored in binary get the shortest one."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, ClassIndex):
        return value.name
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        value = value.tolist()
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas says "absent".
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    if isinstance(value, list):
        value = [item.name if isinstance(item, ClassIndex) else item for item in value]
    if isinstance(value, (bool, list, tuple, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def is_blank(cell: Cell | None) -> bool:
    return cell is None or not answer_text(cell.value).strip()
