"""Work on daemon threads. Unlike an executor's, they never keep the process from exiting."""

import asyncio
import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

LOOPS: "weakref.WeakSet[asyncio.AbstractEventLoop]" = weakref.WeakSet()
"""Those of all `LoopThread`s."""


async def in_thread(function: Callable[[], T]) -> T:
    """One call, on a new thread. If it is cancelled, the call goes on."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(call,), name="treadle-job", daemon=True).start()
    return await asyncio.wrap_future(outcome)


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also for a thread that has an event loop already, as in a notebook."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


class LoopThread:
    """An event loop on a daemon thread, to which any thread or loop can hand coroutines. It starts on first use."""

    def __init__(
        self,
        name: str,
        close_seconds: float = 2.0,
        new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
    ) -> None:
        self._lock = threading.Lock()
        self._new_loop = new_loop
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread = threading.Thread(target=self._serve, name=f"treadle-{name}", daemon=True)
        self._name = name
        self._close_seconds = close_seconds
        self._closed = False

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Cancelling the future cancels the coroutine, as does `close`."""
        with self._lock:
            if self._closed:
                coroutine.close()
                raise RuntimeError(f"The {self._name} is closed.")
            if self.loop is None:
                self.loop = self._new_loop()
                LOOPS.add(self.loop)
                self.thread.start()
            return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(coroutine))

    def close(self, *, wait: bool = True) -> None:
        with self._lock:
            was_closed = self._closed
            self._closed = True
        if self.loop is not None and not was_closed:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join(self._close_seconds if wait else 0)  # A user's coroutine may never let go.

    def _serve(self) -> None:
        loop = self.loop
        assert loop is not None
        with asyncio.Runner(loop_factory=lambda: loop):  # On exit, it cancels what is left and closes the loop.
            while True:
                # A task that raises one of these holds it for whoever awaits the task, and also stops its loop.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    return loop.run_forever()
