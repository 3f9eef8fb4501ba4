"""Calls a user's plain function without holding up an event loop."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

from treadle.usercode import children
from treadle.usercode.alarms import alarms_diverted, own_alarms
from treadle.usercode.blame import note_place, thread_at
from treadle.usercode.deadline import raise_in_thread

T = TypeVar("T")

Calls = queue.SimpleQueue[Callable[[], None] | None]


class CallThread:
    """Makes one call after another on the same thread, which is replaced if a call is cut off."""

    def __init__(self, *, one_call: bool = False) -> None:
        self._noting_children = children.on_this_new_thread if one_call else children.on_this_thread
        self._thread: threading.Thread | None = None
        self._calls: Calls

    @classmethod
    def borrowing(cls, thread: threading.Thread, calls: Calls) -> Self:
        """Uses a thread that is already running whatever is put in `calls`."""
        borrowed = cls()
        borrowed._thread = thread
        borrowed._calls = calls
        return borrowed

    async def call(self, function: Callable[[], T]) -> T:
        """Makes one call. When cancelled, it tells the thread to exit and kills the call's processes."""
        outcome: Future[tuple[Any, BaseException | None]] = Future()
        outcome.set_running_or_notify_cancel()
        started: children.Started = []

        def call() -> None:
            try:
                with children.noting(started), self._noting_children(), own_alarms():
                    result = function(), None
            except BaseException as error:
                result = None, error  # type: ignore[assignment]
            outcome.set_result(result)

        thread = self._thread or self._start()
        try:
            with alarms_diverted():
                self._calls.put(partial(contextvars.copy_context().run, call))
                value, error = await asyncio.wrap_future(outcome)
        except asyncio.CancelledError as cancelled:
            if not outcome.done():
                note_place(cancelled, thread_at(thread))
                running = children.still_running(started)
                # Left alone, an endless loop would compete for the interpreter until the process ends.
                raise_in_thread(thread, SystemExit)
                children.end(running)
                self.close()
            raise
        if error is not None:
            raise error
        return value

    def close(self) -> None:
        if self._thread:
            self._calls.put(None)
        self._thread = None

    def _start(self) -> threading.Thread:
        def serve(calls: Calls) -> None:
            with contextlib.suppress(SystemExit):
                while call := calls.get():
                    call()

        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=serve, args=(self._calls,), name="treadle-call", daemon=True)
        self._thread.start()
        return self._thread


MAIN_THREAD: contextvars.ContextVar[CallThread | None] = contextvars.ContextVar("main_thread", default=None)
"""Set for a call that has the main thread of a worker process, and so can have real signals."""


async def call_plain(function: Callable[[], T]) -> T:
    """One call, on a thread of its own. It may use `signal.alarm`."""
    if main := MAIN_THREAD.get():
        return await main.call(function)
    with contextlib.closing(CallThread(one_call=True)) as thread:
        return await thread.call(function)
