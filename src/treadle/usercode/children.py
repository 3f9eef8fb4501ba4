"""Keeps track of the processes that a call to users' code starts, to end them if the call is cut off."""

import asyncio
import contextlib
import math
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

Started = list[Callable[[], Iterable[int]]]
"""Each gives the ids of some processes, if they are still running."""

_LISTS: ContextVar[tuple[Started, ...]] = ContextVar("started", default=())


@contextlib.contextmanager
def noting(started: Started) -> Iterator[None]:
    """Adds to the list what this context starts through a `NotingLoop`, or inside `on_this_thread`."""
    before = _LISTS.get()
    _LISTS.set((*before, started))
    try:
        yield
    finally:
        _LISTS.set(before)


def disown() -> None:
    """Stops noting this task's processes for its caller, since from now on they serve others too."""
    _LISTS.set(())


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    """Notes the processes that a call starts, where it has its thread to itself."""
    thread = threading.current_thread()
    earlier = of_thread(thread)
    left_running: list[psutil.Process] | None = None

    def running() -> set[int]:
        if left_running is None:
            return of_thread(thread) - earlier
        return {process.pid for process in left_running if process.is_running()}

    _note(running)
    try:
        yield
    finally:
        left_running = [*_processes(running())]


@contextlib.contextmanager
def on_this_new_thread() -> Iterator[None]:
    """Notes the processes of a thread that makes one call and ends. They are looked up only if it is cut off."""
    thread = threading.current_thread()
    _note(lambda: of_thread(thread) if thread.is_alive() else ())
    yield


class NotingLoop(asyncio.SelectorEventLoop):
    """The event loop for users' coroutines. They share its thread, so it tells their processes apart itself."""

    async def subprocess_exec(self, *arguments: Any, **keywords: Any) -> Any:
        return _noted(*await super().subprocess_exec(*arguments, **keywords))

    async def subprocess_shell(self, *arguments: Any, **keywords: Any) -> Any:
        return _noted(*await super().subprocess_shell(*arguments, **keywords))

    def run_in_executor(self, executor: Any, func: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":  # type: ignore[override]
        lists = _LISTS.get()

        def call() -> T:
            _LISTS.set(lists)
            with on_this_thread():
                return func(*arguments)

        if isinstance(executor, ThreadPoolExecutor | None):
            return super().run_in_executor(executor, call)
        return super().run_in_executor(executor, func, *arguments)


def of_thread(thread: threading.Thread, younger: float = math.inf) -> set[int]:
    """The processes that a thread has started. `younger` is an age in seconds."""
    if sys.platform != "linux":
        return _waited_for(thread)
    found = set()
    with contextlib.suppress(OSError):  # The thread or the process has ended.
        for pid in Path(f"/proc/self/task/{thread.native_id}/children").read_text().split():
            with contextlib.suppress(OSError):
                fields = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
                started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
                if time.clock_gettime(time.CLOCK_BOOTTIME) - started < younger:
                    found.add(int(pid))
    return found


def end(pids: Iterable[int]) -> None:
    """Kills these processes, and all that they have started."""
    for root in _processes(pids):
        family = []
        with contextlib.suppress(psutil.Error):
            family = [root, *root.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()


def still_running(started: Started) -> set[int]:
    return {pid for running in list(started) for pid in running()}


def _waited_for(thread: threading.Thread) -> set[int]:
    """Only Linux knows which thread started a process. Elsewhere its stack shows the one that it waits for."""
    top = sys._current_frames().get(thread.ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
    values = [value for frame in frames if frame.f_globals is vars(subprocess) for value in frame.f_locals.values()]
    return {value.pid for value in values if isinstance(value, subprocess.Popen) and value.pid}


def _processes(pids: Iterable[int]) -> Iterator[psutil.Process]:
    for pid in pids:
        with contextlib.suppress(psutil.Error):  # It has ended.
            yield psutil.Process(pid)


def _noted(transport: asyncio.SubprocessTransport, protocol: Any) -> tuple[asyncio.SubprocessTransport, Any]:
    _note(lambda: [transport.get_pid()] if transport.get_returncode() is None else [])
    return transport, protocol


def _note(running: Callable[[], Iterable[int]]) -> None:
    for started in _LISTS.get():
        started.append(running)
