"""The time limits of calls to users' code."""

import asyncio
import contextlib
import ctypes
import signal
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from treadle.usercode import children

GRACE_SECONDS = 3.0
"""For cleaning up, once a deadline has passed."""

CALL_DEADLINE: ContextVar[asyncio.Timeout | None] = ContextVar("deadline", default=None)
"""The time limit of the call that is under way."""


def stop_clock() -> None:
    """Lifts the time limit of the call that is under way, for a wait that has a limit of its own."""
    if deadline := CALL_DEADLINE.get():
        deadline.reschedule(None)


@dataclass(eq=False)
class Watch:
    """What a task's current call is held to, for whoever must notice that it ignores being cancelled."""

    deadlines: list[asyncio.Timeout] = field(default_factory=list)
    started: children.Started = field(default_factory=list)
    _expired_since: float | None = None

    def is_overdue(self) -> bool:
        """Whether a deadline and its grace have passed. The grace counts from when this first finds one expired."""
        if not any(deadline.expired() for deadline in self.deadlines):
            self._expired_since = None
            return False
        self._expired_since = self._expired_since or time.monotonic()
        return time.monotonic() - self._expired_since > GRACE_SECONDS


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextlib.contextmanager
def calling_users_code(*deadlines: asyncio.Timeout) -> Iterator[None]:
    """Holds the code to these deadlines. If it is cut off, the processes that it has started are killed."""
    watch = WATCH.get() or Watch()
    before = watch.deadlines, watch.started
    watch.deadlines = [*watch.deadlines, *deadlines]
    watch.started = []
    try:
        with children.noting(watch.started):
            yield
    except asyncio.CancelledError:
        children.end(children.still_running(watch.started))
        raise
    finally:
        watch.deadlines, watch.started = before


def raise_in_thread(thread: threading.Thread, kind: type[BaseException]) -> None:
    """Raises an exception in another thread, at its next line of Python."""
    if thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(kind))


class OutOfTime(BaseException):
    """The end of a `time_limit`. It is not an Exception, so that a handler of errors lets it through."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises OutOfTime in this thread after `seconds`. On the main thread it ends a sleep or a blocking read too."""
    thread = threading.current_thread()
    ended = threading.Event()
    by_signal = thread is threading.main_thread() and hasattr(signal, "SIGURG")  # Which by default does nothing.

    def stop(*_: object) -> None:
        if not ended.is_set():
            raise OutOfTime

    def ring() -> None:
        wait = min(seconds, threading.TIMEOUT_MAX)
        while not ended.wait(wait):  # Again and again, since a bare `except` may swallow it.
            if by_signal:
                signal.pthread_kill(thread.ident or 0, signal.SIGURG)
            else:
                raise_in_thread(thread, OutOfTime)
            wait = 1.0

    previous = signal.signal(signal.SIGURG, stop) if by_signal else None
    threading.Thread(target=ring, name="treadle-limit", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        if by_signal:
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
