"""Work on daemon threads. Unlike an executor's, they never keep the process from exiting."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """Calls `function` on a new thread. When cancelled, returns at once and tells the thread to exit."""
    future: Future[T] = Future()

    def call() -> None:
        with contextlib.suppress(SystemExit):  # Sent from below, once nobody waits for the result.
            try:
                future.set_result(function())
            except (Exception, asyncio.CancelledError) as error:
                future.set_exception(error)

    future.set_running_or_notify_cancel()
    thread = threading.Thread(target=call, name="treadle-call", daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        if not future.done():
            # Left alone, an endless loop would compete with training for the interpreter until the run ends.
            raise_in_thread(thread, SystemExit)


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
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name=f"treadle-{name}", daemon=True)
        self._name, self._close_seconds, self._closed = name, close_seconds, False

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Cancelling the future cancels the coroutine, as does `close`."""
        with self._lock:
            if self._closed:
                coroutine.close()
                raise RuntimeError(f"The {self._name} is closed.")
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(coroutine))

    def close(self) -> None:
        with self._lock:
            was_closed, self._closed = self._closed, True
        if self._loop is not None and not was_closed:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(self._close_seconds)  # A user's coroutine may never let go.

    def _serve(self) -> None:
        loop = self._loop
        assert loop is not None
        with asyncio.Runner(loop_factory=lambda: loop):  # On exit, it cancels what is left and closes the loop.
            loop.run_forever()
