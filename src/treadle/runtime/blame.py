"""Says where in the user's own code something went wrong, or is waiting."""

import asyncio
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

LONGEST_MESSAGE = 1000
FAULTS = (Exception, SystemExit, KeyboardInterrupt, BaseExceptionGroup)
"""What users' code may raise by accident. Off the main thread, KeyboardInterrupt is never Ctrl-C."""

_PACKAGE = Path(__file__).parents[1]
_STANDARD = Path(sysconfig.get_path("stdlib"))
_WAITED_AT = "treadle_waited_at"


def describe(error: BaseException) -> str:
    """Such as `KeyError: 'x' (reward.py, line 3)`."""
    message = str(traceback.TracebackException(type(error), error, None, compact=True))  # Even if __str__ raises.
    return f"{type(error).__name__}: {shortened(message)}{raised_at(error)}"


def shortened(text: str) -> str:
    more = f"... [{len(text) - LONGEST_MESSAGE} more characters]" * (len(text) > LONGEST_MESSAGE)
    return text[:LONGEST_MESSAGE].encode(errors="backslashreplace").decode() + more


def raised_at(error: BaseException) -> str:
    """Such as ` (reward.py, line 3)`, or nothing. For a timeout, it is the line that was cut off."""
    link: BaseException | None = error
    for _ in range(3):
        if link is None:
            break
        if place := getattr(link, _WAITED_AT, "") or _place(traceback.walk_tb(link.__traceback__)):
            return place
        link = link.__context__
    return ""


def note_place(error: BaseException, place: str) -> None:
    """For an error whose traceback does not pass through the code that it is about."""
    setattr(error, _WAITED_AT, place)


def thread_at(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return _place(reversed([*traceback.walk_stack(frame)])) if frame else ""


def task_at(task: "asyncio.Task[Any]") -> str:
    frames = []
    waiting: Any = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        waiting = getattr(waiting, "cr_await", None)
    return _place(frames)


def defined_at(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return _text(code.co_filename, code.co_firstlineno) if code and _is_foreign(code.co_filename) else ""


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line of the user's own. If all of their code is installed as packages, the outermost of that."""
    foreign = [(frame.f_code.co_filename, line) for frame, line in frames if _is_foreign(frame.f_code.co_filename)]
    own = [each for each in foreign if not _is_installed(each[0])]
    return _text(*(own[-1] if own else foreign[0])) if foreign else ""


def _text(file: str, line: int) -> str:
    return f" ({Path(file).name}, line {line})"


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _is_foreign(file: str) -> bool:
    if (path := Path(file)).is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "recipes")
    return not file.startswith("<frozen") and (_is_installed(file) or not path.is_relative_to(_STANDARD))
