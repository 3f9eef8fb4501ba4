"""Ctrl-C in the training loop, which waits until it is safe to save."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class Interrupts:
    """Turns a signal into a request to stop, which the training loop takes up when it can."""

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
