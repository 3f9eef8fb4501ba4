"""Interrupting the training loop: by Ctrl-C, which waits until it is safe to save, or at a time limit."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from treadle.runtime.threads import raise_in_thread

T = TypeVar("T")

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class Interrupts:
    def __init__(self) -> None:
        self._requested = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Holds back the first SIGINT or SIGTERM until `check`. A second one interrupts at once."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._request) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def check(self) -> None:
        if self._requested:
            raise KeyboardInterrupt

    def result(self, future: Future[T]) -> T:
        """Waits for a future, unless a stop is requested first."""
        try:
            while not wait([future], POLL_SECONDS).done:
                self.check()
            return future.result()
        finally:
            future.cancel()

    def _request(self, number: int, frame: object) -> None:
        self.check()
        self._requested = True
        log.warning("Stopping once the last whole step is saved. Press Ctrl-C again to drop the step under way.")


class OutOfTime(BaseException):
    """Not an Exception, so that a handler of errors lets it through."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """For code that must stay on this thread. On the main thread it ends a sleep or a blocking read too."""
    thread, ended = threading.current_thread(), threading.Event()
    by_signal = thread is threading.main_thread() and hasattr(signal, "SIGURG")  # Which by default does nothing.

    def stop(*_: object) -> None:
        if not ended.is_set():
            raise OutOfTime

    def ring() -> None:
        wait = min(seconds, threading.TIMEOUT_MAX)
        while not ended.wait(wait):  # Again and again, since a bare `except` may swallow it.
            signal.pthread_kill(thread.ident or 0, signal.SIGURG) if by_signal else raise_in_thread(thread, OutOfTime)
            wait = 1.0

    previous = signal.signal(signal.SIGURG, stop) if by_signal else None
    threading.Thread(target=ring, name="treadle-limit", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        if by_signal:
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
