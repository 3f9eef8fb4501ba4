"""Says where in the user's own code something went wrong, or is waiting."""

import asyncio
import faulthandler
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from treadle.runtime.restoring import afterwards
from treadle.runtime.threads import LOOPS

LONGEST_MESSAGE = 1000
FAULTS = (Exception, SystemExit, KeyboardInterrupt, BaseExceptionGroup)
"""What users' code may raise by accident. Off the main thread, KeyboardInterrupt is never Ctrl-C."""
PLACES_IN_WORKERS: dict[int, list[str]] = {}
"""The `users_places` of each worker process whose calls have not been ending."""

_PACKAGE = Path(__file__).parents[1]
_STANDARD = Path(sysconfig.get_path("stdlib"))
_WAITED_AT = "treadle_waited_at"
_DUMPED_FRAME = re.compile(r'^  File "([^<].*)", line (\d+) in ', re.MULTILINE)


class Described(Exception):
    """An error in another process. The message is what `describe` made of it there."""


class TimedOut(TimeoutError):
    """A timeout that keeps its place. asyncio would copy a plain TimeoutError between futures, and lose it."""


class Stuck(Exception):
    """The job blocked its loop or ignored its deadline. The message is the place."""


class Displaced(Stuck):
    """Another job blocked the loop, or may have ended the process. This one may be run again."""


def describe(error: BaseException) -> str:
    """An error with its place, such as `KeyError: 'x' (reward.py, line 3)`."""
    if isinstance(error, Described):
        return str(error)
    message = str(traceback.TracebackException(type(error), error, None, compact=True))  # Even if __str__ raises.
    return f"{type(error).__name__}: {shortened(message)}{raised_at(error)}"


def shortened(text: str) -> str:
    excess = len(text) - LONGEST_MESSAGE
    more = f"... [{excess} more characters]" if excess > 0 else ""
    return text[:LONGEST_MESSAGE].encode(errors="backslashreplace").decode() + more


def raised_at(error: BaseException) -> str:
    """An error's place, such as ` (reward.py, line 3)`, or nothing. For a timeout, it is the line that was cut off."""
    link: BaseException | None = error
    for _ in range(3):
        if link is None:
            break
        if place := getattr(link, _WAITED_AT, "") or _place(traceback.walk_tb(link.__traceback__)):
            return place
        link = link.__context__
    return ""


def note_place(error: BaseException, place: str) -> None:
    """Gives a place to an error whose traceback does not pass through the code that it is about."""
    setattr(error, _WAITED_AT, place)


def timeout_at(place: str) -> TimeoutError:
    error = TimedOut()
    note_place(error, place)
    return error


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


def users_places() -> list[str]:
    """Each line of users' code that a thread, a task or a worker of ours is at."""
    threads = [thread_at(thread) for thread in threading.enumerate() if thread.name.startswith("treadle-")]
    loops = [loop for loop in list(LOOPS) if loop.is_running()]
    tasks = [task_at(task) for loop in loops for task in asyncio.all_tasks(loop) - {asyncio.current_task(loop)}]
    workers = [place for places in list(PLACES_IN_WORKERS.values()) for place in places]
    return [place for place in threads + tasks + workers if place]


def name_crashes() -> None:
    """Makes a segfault in an extension print the line that called it."""
    if sys.__stderr__ and not faulthandler.is_enabled():
        faulthandler.enable(sys.__stderr__, all_threads=False)
        afterwards(faulthandler.disable)


def defined_at(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return _text(code.co_filename, code.co_firstlineno) if code and _is_foreign(code.co_filename) else ""


def place_in_dump(dump: str) -> str:
    """The user's line in what `faulthandler` wrote. The thread that got the signal comes first."""
    for stack in sorted(dump.split("\n\n"), key=lambda stack: "Current thread" not in stack):
        if place := _place_among((file, int(line)) for file, line in reversed(_DUMPED_FRAME.findall(stack))):
            return place
    return ""


def is_library(file: str) -> bool:
    """Whether it is part of Python, or of an installed package."""
    return _is_installed(file) or Path(file).is_relative_to(_STANDARD)


def is_users(file: str) -> bool:
    return _is_foreign(file) and not _is_installed(file)


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    return _place_among((frame.f_code.co_filename, line) for frame, line in frames)


def _place_among(lines: Iterable[tuple[str, int]]) -> str:
    """The innermost line of the user's own. If all of their code is installed as packages, the outermost of that."""
    foreign = [(file, line) for file, line in lines if _is_foreign(file)]
    own = [each for each in foreign if not _is_installed(each[0])]
    return _text(*(own[-1] if own else foreign[0])) if foreign else ""


def _text(file: str, line: int) -> str:
    return f" ({Path(file).name}, line {line})"


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _is_foreign(file: str) -> bool:
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "recipes")
    return not file.startswith("<frozen") and (_is_installed(file) or not path.is_relative_to(_STANDARD))
