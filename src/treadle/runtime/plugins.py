"""Loads the user's own code, named as `file.py:name`."""

import functools
import hashlib
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.errors import TreadleError, suggest

_REFERENCE = re.compile(r"(?P<path>.+\.py):(?P<name>\w+)")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def load_callable(reference: str) -> Callable[..., Any]:
    """The function or class that `file.py:name` names."""
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise TreadleError(f"{reference!r} does not name Python code. Write it as file.py:name.")
    path, name = Path(match["path"]).expanduser(), match["name"]
    if not path.is_file():
        raise TreadleError(f"{reference}: there is no file {path}.")
    members = vars(_import_file(path.resolve(), path.stat().st_mtime_ns))
    offered = {key: value for key, value in members.items() if callable(value) and not key.startswith("__")}
    if name not in offered:
        hint = suggest(name, offered) if offered else "It defines none."
        raise TreadleError(f"{path} has no function or class {name!r}. {hint}")
    return offered[name]


def choose(what: str, name: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """A built-in by its name, or the user's own by `file.py:name`."""
    if name in built_in:
        return built_in[name]
    if is_reference(name):
        return load_callable(name)
    raise TreadleError(f"Unknown {what} {name!r}. {suggest(name, built_in)} Your own is written as file.py:name.")


@functools.cache
def _import_file(path: Path, modified_ns: int) -> ModuleType:
    # The path is in the module's name, so that two files called reward.py stay apart.
    name = f"treadle_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Like a script, the file may import its neighbours.
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise TreadleError(f"{path} could not be imported: {type(error).__name__}: {error}") from error
    return module
