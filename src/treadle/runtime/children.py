"""Keeps track of the processes that a call to users' code starts, to end them if the call is cut off."""

import contextlib
import functools
import math
import os
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

Started = list["subprocess.Popen[Any]"]

_LISTS: ContextVar[tuple[Started, ...]] = ContextVar("started", default=())


@contextlib.contextmanager
def noting(started: Started) -> Iterator[None]:
    """Adds to the list whatever is started through `subprocess` or `asyncio` in this context."""
    _divert()
    before = _LISTS.get()
    _LISTS.set((*before, started))
    try:
        yield
    finally:
        _LISTS.set(before)


def disown() -> None:
    """What this task starts from now on serves others besides its caller."""
    _LISTS.set(())


def of_thread(native_id: int | None, younger: float = math.inf) -> set[int]:
    """Linux knows which thread forked a process, which covers `os.system` and `multiprocessing` too.

    `younger` is an age in seconds.
    """
    found = set()
    with contextlib.suppress(OSError):
        for pid in Path(f"/proc/self/task/{native_id}/children").read_text().split():
            with contextlib.suppress(OSError):
                ticks = int(Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[19])
                if time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK") < younger:
                    found.add(int(pid))
    return found


def end(started: Started, pids: Iterable[int] = ()) -> None:
    """Kills them, and all that they have started."""
    for pid in {*pids, *(process.pid for process in started if process.returncode is None)}:
        family = []
        with contextlib.suppress(psutil.Error):
            family = [root := psutil.Process(pid), *root.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()


@functools.cache
def _divert() -> None:
    real = subprocess.Popen.__init__

    @functools.wraps(real)
    def start(process: Any, *arguments: Any, **keywords: Any) -> None:
        real(process, *arguments, **keywords)
        for started in _LISTS.get():
            started.append(process)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign,assignment]
