"""Tells when the code of a user's reward has changed between two starts of a run."""

import ast
import contextlib
import hashlib
import inspect
from functools import partial
from pathlib import Path
from typing import Any

from treadle.config.run import Config
from treadle.rewards.config import read_parts
from treadle.usercode.plugins import is_reference


def reward_fingerprints(config: Config) -> dict[str, str]:
    """By the reward's name. Of a file all the code counts, since a function has helpers. Comments never do."""
    found = {}
    for source, own in config.sources.items():
        for part in read_parts(own.reward) if own.reward is not None else ():
            if callable(part.use):
                code = _outline(part.use)
            elif is_reference(part.use) and (path := Path(part.use.rpartition(":")[0]).expanduser()).is_file():
                code = ast.dump(ast.parse(path.read_bytes()))
            else:
                continue
            found[f"{source}/{part.name}" if source else part.name] = hashlib.sha256(code.encode()).hexdigest()[:16]
    return found


def _outline(thing: Any) -> str:
    """From compiled code, as a notebook's function may have no source file."""
    if inspect.iscode(thing):
        return f"{thing.co_code.hex()} {thing.co_names} {[*map(_outline, thing.co_consts)]}"
    if not callable(thing):
        return repr(sorted(map(repr, thing)) if isinstance(thing, frozenset) else thing)
    function = inspect.unwrap(getattr(thing, "func", thing))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{_outline(code)} {_settings(thing, function)}" if code else ""


def _settings(thing: Any, function: Any) -> list[object]:
    """The numbers and text that a partial, a closure or a default gives the function."""
    values = (
        [*getattr(thing, "args", ()), *getattr(thing, "keywords", {}).items()] if isinstance(thing, partial) else []
    )
    if inspect.isfunction(function):
        values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                values.append(cell.cell_contents)
    return [value for value in values if _is_constant(value)]


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, str | int | float | None)
