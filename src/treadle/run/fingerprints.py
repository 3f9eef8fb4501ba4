"""Tells when the code of a user's reward has changed between two starts of a run."""

import ast
import hashlib
import inspect
from pathlib import Path
from typing import Any

from treadle.config.run import Config
from treadle.rewards.config import read_parts
from treadle.runtime.plugins import is_reference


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
    return _outline(code) if code else ""
