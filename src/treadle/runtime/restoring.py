"""Leaves the process of a program that calls Treadle as it was."""

import contextlib
import gc
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_lock = threading.RLock()
_undo = contextlib.ExitStack()
_calls = 0


def afterwards(undo: Callable[..., object], *arguments: Any) -> None:
    """Calls `undo` when `leaving_no_trace` ends, the latest first. Outside one, a change is there to stay."""
    with _lock:
        if _calls:
            _undo.callback(undo, *arguments)


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Undoes a block's changes to the process when it ends.

    For each function of the API that does a whole job. Of calls that overlap, the last to end restores.
    """
    global _calls
    with _lock:
        _calls += 1
        if _calls == 1:
            _undo.callback(_restore_variables, dict(os.environ))
            if "transformers" in sys.modules and "torch" in sys.modules:
                _freeze_until_the_end()
    callers_error = sys.exception()
    try:
        yield
    except BaseException as error:
        _drop_locals(error, callers_error)
        raise
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _finish()


def freeze_collector() -> bool:
    """Keeps the collector from walking what exists now. It does nothing if the program has frozen objects already."""
    if gc.get_freeze_count():
        return False
    gc.freeze()
    return True


def _freeze_until_the_end() -> None:
    """Freezes the objects that exist now, until the call ends.

    The collection at the end then walks only what this call made, and not those libraries.
    """
    if freeze_collector():
        _undo.callback(gc.unfreeze)


def _finish() -> None:
    gc.collect()  # A model lies in cycles, and too few objects are made later for the collector to come by itself.
    _undo.close()


def _restore_variables(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


def _drop_locals(error: BaseException, callers: BaseException | None) -> None:
    """Clears the local variables of an error's frames.

    A notebook keeps the last traceback, and its frames would keep the model.
    """
    seen = {id(callers), id(None)}
    link: Any = error
    while id(link) not in seen:
        seen.add(id(link))
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if not frame.f_code.co_flags & _RESUMABLE:  # To clear one of those would end it.
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
        link = link.__cause__ or link.__context__
