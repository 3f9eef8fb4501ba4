"""An event loop on a daemon thread. Unlike an executor's threads, it never keeps the process from exiting."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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
