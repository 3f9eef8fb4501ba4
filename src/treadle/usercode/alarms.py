"""Lets users' code use `signal.alarm`, which Python allows only on the main thread.

math-verify and many graders put a time limit on sympy that way, and turn the error that they get elsewhere into a
score of 0. On a thread that has entered `own_alarms`, a timer stands in for the signal.
Every other thread gets the real functions.
"""

import contextlib
import inspect
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import CodeType, FunctionType, ModuleType
from typing import Any

from treadle.usercode.blame import is_users
from treadle.usercode.deadline import raise_in_thread

NAP_SECONDS = 0.02

_DIVERTED = ((signal, "signal"), (signal, "alarm"), (signal, "setitimer"), (time, "sleep"))

_own = threading.local()
_lock = threading.RLock()
_holders = 0
_undo = contextlib.ExitStack()


class _Alarm:
    """One thread's stand-in for SIGALRM. A diverted function calls the method of its name, with the real one."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._handler = signal.getsignal(signal.SIGALRM)
        self._timer: threading.Timer | None = None

    def signal(self, real: Any, number: int, handler: Any) -> Any:
        if number != signal.SIGALRM:
            raise ValueError("a reward, a tool or an environment can handle no signal but SIGALRM")
        previous = self._handler
        self._handler = handler
        return previous

    def setitimer(self, real: Any, which: int, seconds: float, interval: float = 0.0) -> tuple[float, float]:
        self.set(seconds)
        return 0.0, 0.0

    def alarm(self, real: Any, seconds: int) -> int:
        self.set(seconds)
        return 0

    def sleep(self, real: Callable[[float], None], seconds: float) -> None:
        """A thread gets an exception only between two lines of Python, so under an alarm it sleeps in naps."""
        end = time.monotonic() + seconds
        while self._timer and end - time.monotonic() > NAP_SECONDS:
            real(NAP_SECONDS)
        real(min(seconds, max(0.0, end - time.monotonic())))

    def set(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self._ring) if seconds else None
        if self._timer:
            self._timer.daemon = True
            self._timer.start()

    def _ring(self) -> None:
        try:
            if callable(self._handler):
                self._handler(signal.SIGALRM, None)
        except BaseException as error:
            if self._timer is threading.current_thread():
                raise_in_thread(self._thread, _class_that_gives(error))


def _class_that_gives(error: BaseException) -> type[BaseException]:
    """Only a class can be raised in another thread, and the error's own would lose its arguments."""
    return type("Alarm", (BaseException,), {"__new__": lambda *_: error})


@contextlib.contextmanager
def alarms_diverted() -> Iterator[None]:
    """Patches the functions of `_DIVERTED`, until the last holder leaves.

    It is held by whoever waits for a call, since the call may never end.
    """
    global _holders
    with _lock:
        _holders += 1
        if _holders == 1:
            for module, name in _DIVERTED:
                _divert(module, name)
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()


def _divert(module: ModuleType, name: str) -> None:
    real = getattr(module, name)

    @wraps(real)
    def diverted(*arguments: Any, **keywords: Any) -> Any:
        alarm = getattr(_own, "alarm", None)
        # A thread that forks becomes the main one.
        if alarm is None or threading.current_thread() is threading.main_thread():
            return real(*arguments, **keywords)
        return getattr(alarm, name)(real, *arguments, **keywords)

    def put_back() -> None:
        if getattr(module, name) is diverted:
            setattr(module, name, real)

    setattr(module, name, diverted)
    _undo.callback(put_back)


@contextlib.contextmanager
def own_alarms() -> Iterator[None]:
    """Gives this thread an alarm of its own for one call. It works only inside `alarms_diverted`."""
    if threading.current_thread() is threading.main_thread():
        yield
        return
    _own.alarm = alarm = getattr(_own, "alarm", None) or _Alarm()
    try:
        yield
    finally:
        alarm.set(0)


def sets_alarms(function: Any) -> bool:
    """Whether a function names an alarm, or its decorators do, or the user's own functions and classes that it names.

    Only a real signal ends a blocking read, a pattern that backtracks or a huge power.
    """
    pending = [function, type(function)]
    seen = set()
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, FunctionType):
            names = _names_in(each.__code__)
            if names & {"SIGALRM", "setitimer"} or {"signal", "alarm"} <= names:
                return True
            if hasattr(each, "__wrapped__"):
                pending.append(each.__wrapped__)
            if is_users(each.__code__.co_filename):
                pending += _named_by(each, names)
        elif isinstance(each, partial):
            pending.append(each.func)
        elif inspect.isclass(each):
            pending += [member for member in vars(each).values() if isinstance(member, FunctionType)]
    return False


def _named_by(function: FunctionType, names: set[str]) -> list[Any]:
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            found.append(cell.cell_contents)
    modules = [vars(each) for each in found if isinstance(each, ModuleType)]
    own = [members for members in modules if members.get("__file__") and is_users(members["__file__"])]
    return found + [members[name] for members in own for name in names & members.keys()]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
