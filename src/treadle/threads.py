"""Work on daemon threads. Unlike an executor's, they never keep the process from exiting."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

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
        if not future.done() and thread.ident is not None:
            # Left alone, an endless loop would compete with training for the interpreter until the run ends.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
