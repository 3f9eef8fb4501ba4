"""reasoning-gym's generated tasks, named as `gym:task?option=value&option=value`."""

import json
from typing import Any
from urllib.parse import parse_qsl

from treadle.data.rows import Records
from treadle.errors import TreadleError, missing_extra, suggest

PREFIX = "gym:"
DEFAULTS = {"seed": 0, "size": 2000}  # The library's own default seed is random, and a run could not resume on it.


def read_gym(location: str) -> Records:
    """The `gym` column says how to make the task again, for the `gym` reward."""
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise missing_extra(location, "gym") from error

    name, _, query = location.removeprefix(PREFIX).partition("?")
    if name not in DATASETS:
        raise TreadleError(f"reasoning-gym has no task {name!r}. {suggest(name, DATASETS)}")
    try:
        options = DEFAULTS | {key: _value(text) for key, text in parse_qsl(query, strict_parsing=True)}
        dataset = create_dataset(name, **options)
    except (TypeError, ValueError, AssertionError) as error:
        raise TreadleError(f"{location} has bad options: {error}") from error
    for index in range(len(dataset)):
        entry = dataset[index]
        row = {"prompt": entry["question"], "answer": entry["answer"] or "", "gym": json.dumps([name, options, index])}
        yield row, f"{location}, row {index + 1}"


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
