"""Work on daemon threads. Unlike an executor's, they never keep the process from exiting."""

import asyncio
import contextlib
import contextvars
import ctypes
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from treadle.runtime import children
from treadle.runtime.blame import note_place, task_at, thread_at

T = TypeVar("T")

CALLS = "treadle-call"
_LOOPS: "weakref.WeakSet[asyncio.AbstractEventLoop]" = weakref.WeakSet()


class CallThread:
    """Makes one call after another on the same thread, which is replaced if a call is cut off."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None]

    async def call(self, function: Callable[[], T]) -> T:
        """When cancelled, returns at once, tells the thread to exit and kills what the call had started."""
        outcome: Future[tuple[Any, BaseException | None]] = Future()
        outcome.set_running_or_notify_cancel()
        started: children.Started = []

        def call() -> None:
            try:
                with children.noting(started):
                    result = function(), None
            except BaseException as error:
                result = None, error  # type: ignore[assignment]
            outcome.set_result(result)

        earlier = children.of_thread(self._thread.native_id) if self._thread else set()
        thread = self._thread or self._start()
        self._calls.put(partial(contextvars.copy_context().run, call))
        try:
            value, error = await asyncio.wrap_future(outcome)
        except asyncio.CancelledError as cancelled:
            if not outcome.done():
                note_place(cancelled, thread_at(thread))
                forked = children.of_thread(thread.native_id) - earlier
                # Left alone, an endless loop would compete with training for the interpreter until the run ends.
                raise_in_thread(thread, SystemExit)
                children.end(started, forked)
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
        def serve(calls: queue.SimpleQueue[Callable[[], None] | None]) -> None:
            with contextlib.suppress(SystemExit):
                while call := calls.get():
                    call()

        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=serve, args=(self._calls,), name=CALLS, daemon=True)
        self._thread.start()
        return self._thread


async def in_thread(function: Callable[[], T]) -> T:
    """One call, on a new `CallThread`."""
    with contextlib.closing(CallThread()) as thread:
        return await thread.call(function)


def users_places() -> list[str]:
    """Each line of users' code that a thread or task of ours is at."""
    threads = [thread_at(thread) for thread in threading.enumerate() if thread.name.startswith("treadle-")]
    loops = [loop for loop in list(_LOOPS) if loop.is_running()]
    tasks = [task_at(task) for loop in loops for task in asyncio.all_tasks(loop) - {asyncio.current_task(loop)}]
    return [place for place in threads + tasks if place]


def raise_in_thread(thread: threading.Thread, kind: type[BaseException]) -> None:
    """The thread gets it at its next line of Python."""
    if thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(kind))


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also for a thread that has an event loop already, as in a notebook."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


class LoopThread:
    """Any thread or loop can hand it coroutines. It starts on first use."""

    def __init__(self, name: str, close_seconds: float = 2.0) -> None:
        self._lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread = threading.Thread(target=self._serve, name=f"treadle-{name}", daemon=True)
        self._name, self._close_seconds, self._closed = name, close_seconds, False

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Cancelling the future cancels the coroutine, as does `close`."""
        with self._lock:
            if self._closed:
                coroutine.close()
                raise RuntimeError(f"The {self._name} is closed.")
            if self.loop is None:
                self.loop = asyncio.new_event_loop()
                _LOOPS.add(self.loop)
                self.thread.start()
            return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(coroutine))

    def close(self, *, wait: bool = True) -> None:
        with self._lock:
            was_closed, self._closed = self._closed, True
        if self.loop is not None and not was_closed:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join(self._close_seconds * wait)  # A user's coroutine may never let go.

    def _serve(self) -> None:
        loop = self.loop
        assert loop is not None
        with asyncio.Runner(loop_factory=lambda: loop):  # On exit, it cancels what is left and closes the loop.
            while True:
                # A task that raises one of these holds it for whoever awaits the task, and also stops its loop.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    return loop.run_forever()
