"""Lets a reward use `signal.alarm`, which Python allows only on the main thread.

math-verify and many graders put a time limit on sympy that way, and turn the error that they get elsewhere into a
score of 0. On a thread that has entered `own_alarms`, a timer stands in for the signal.
Every other thread gets the real functions.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from treadle.runtime.threads import raise_in_thread

_own = threading.local()


class _Alarm:
    def __init__(self) -> None:
        self._thread, self._handler = threading.current_thread(), signal.SIG_DFL
        self._timer: threading.Timer | None = None

    def signal(self, number: int, handler: Any) -> Any:
        if number != signal.SIGALRM:
            raise ValueError("a reward can handle no signal but SIGALRM")
        previous, self._handler = self._handler, handler
        return previous

    def setitimer(self, which: int, seconds: float, interval: float = 0.0) -> tuple[float, float]:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self._ring) if seconds else None
        if self._timer:
            self._timer.daemon = True
            self._timer.start()
        return 0.0, 0.0

    def alarm(self, seconds: int) -> int:
        return int(self.setitimer(signal.ITIMER_REAL, seconds)[0])

    def _ring(self) -> None:
        try:
            if callable(self._handler):
                self._handler(signal.SIGALRM, None)
        except BaseException as error:
            if self._timer is threading.current_thread():
                raise_in_thread(self._thread, type(error))


@contextlib.contextmanager
def own_alarms() -> Iterator[None]:
    _divert()
    _own.alarm = alarm = getattr(_own, "alarm", None) or _Alarm()
    try:
        yield
    finally:
        alarm.alarm(0)


@functools.cache
def _divert() -> None:
    def diverted(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def call(*arguments: Any, **keywords: Any) -> Any:
            alarm = getattr(_own, "alarm", None)
            return (getattr(alarm, name) if alarm else real)(*arguments, **keywords)

        return call

    for name in ("signal", "alarm", "setitimer"):
        setattr(signal, name, diverted(name, getattr(signal, name)))
