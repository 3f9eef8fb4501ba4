"""Runs a function that gives data in the worker of its folder, since it may fill variables that a reward reads."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from treadle.errors import TreadleError
from treadle.usercode.blame import FAULTS, Described, describe
from treadle.usercode.functions import portable
from treadle.usercode.importing import UsersFile
from treadle.usercode.plugins import load_callable, names_file
from treadle.usercode.pool import Hosted, has_worker
from treadle.usercode.threads import call_plain
from treadle.usercode.worker import RefusedInWorker

LARGEST_BATCH = 1024

_NUMBERS = itertools.count()


def load_rows_function(reference: str) -> Callable[[], Any]:
    """The function that gives rows. Where no other code of its folder has a worker, it runs in this process."""
    if names_file(reference) and has_worker(reference):
        return partial(_call, reference)
    return load_callable(reference)


def _call(reference: str) -> Any:
    code = Hosted(reference)
    number = next(_NUMBERS)
    with contextlib.ExitStack() as stack:
        stack.callback(code.close)
        code.examine(_find)
        gives_rows, result = _wait_for(code, _begin, number)
        if not gives_rows:
            return result
        stack.pop_all()
    return _rows(code, number)


def _rows(code: Hosted, number: int) -> Iterator[Any]:
    """Batches start small, since a slice may want few of the rows."""
    asked = 0
    size = 1
    try:
        while True:
            asked += size
            rows, fault = _wait_for(code, _take, number, size)
            yield from rows
            if fault:
                raise fault
            if len(rows) < size:
                return
            size = min(2 * size, LARGEST_BATCH)
    finally:
        code.repeat_in_new_workers(_repeat, number, asked)
        code.close()


def _wait_for(code: Hosted, function: Any, *arguments: Any) -> Any:
    try:
        return code.wait_for(function, *arguments)
    except RefusedInWorker as error:
        raise TreadleError(error.message) from None


# The rest runs in the worker.

_sources: dict[int, Iterator[Any]] = {}


async def _find(file: UsersFile, name: str) -> None:
    file.member(name)


async def _begin(file: UsersFile, name: str, number: int) -> tuple[bool, Any]:
    result = await call_plain(file.member(name))
    if not isinstance(result, Iterable) or isinstance(result, str | Mapping):
        return False, portable(result)
    _sources[number] = iter(result)
    return True, None


async def _take(file: UsersFile, name: str, number: int, count: int) -> tuple[list[Any], Exception | None]:
    """The next rows, and the fault that came after them."""
    rows: list[Any] = []

    def take() -> None:
        for row in itertools.islice(_sources[number], count):
            rows.append(copy.deepcopy(row))  # A generator may refill one dict.

    try:
        await call_plain(take)
    except FAULTS as error:
        return rows, TreadleError(str(error)) if isinstance(error, TreadleError) else Described(describe(error))
    return rows, None


async def _repeat(file: UsersFile, name: str, number: int, count: int) -> None:
    await call_plain(file.module)
    await _begin(file, name, number)
    await _take(file, name, number, count)
