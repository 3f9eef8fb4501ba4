"""reasoning-gym's generated tasks, named as `gym:task?option=value&option=value`."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from treadle.data.rows import Records
from treadle.errors import TreadleError, missing_extra, suggest

PREFIX = "gym:"
DEFAULTS = {"seed": 0, "size": 2000}  # The library's own default seed is random, and a run could not resume on it.


def read_gym(location: str) -> Records:
    """The rows of a generated task. The `gym` column says how to make each again, for the `gym` reward."""
    if importlib.util.find_spec("reasoning_gym") is None:
        raise missing_extra(location, "gym")
    name, _, query = location.removeprefix(PREFIX).partition("?")
    try:
        pairs = parse_qsl(query.replace("+", "%2B"), strict_parsing=True)  # A plus is a plus, as in `operators`.
    except ValueError as error:
        raise TreadleError(f"{location} has bad options: {error}") from error
    options = DEFAULTS | {key: _value(text) for key, text in pairs}
    made = _generated(name, json.dumps(options))
    if "known" in made:
        raise TreadleError(f"reasoning-gym has no task {name!r}. {suggest(name, made['known'])}")
    if "refusal" in made:
        raise TreadleError(f"{location} has bad options: {made['refusal']}")
    for index, (prompt, answer) in enumerate(made["rows"]):
        row = {"prompt": prompt, "answer": answer, "gym": json.dumps([name, options, index])}
        yield row, f"{location}, row {index + 1}"


@functools.lru_cache(maxsize=8)  # Training and evaluation often take slices of one source.
def _generated(name: str, options: str) -> Any:
    """Generates rows in a process with a fixed hash seed, since some generators walk over sets."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("gym_main.py")), name, options]
    child = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "0"}, capture_output=True, check=False)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise TreadleError(f"reasoning-gym could not generate {name} with the options {options}: {cause}")
    return json.loads(child.stdout)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
