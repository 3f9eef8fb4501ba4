"""Work that a client submits in one request, and collects in another."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from pydantic import ValidationError

from treadle.chat_api.refusals import Refusal
from treadle.errors import TreadleError
from treadle.usercode.blame import shortened

log = logging.getLogger(__name__)

POLL_SECONDS = 30.0  # The SDK gives up on a poll after 45.
# A reply may be lost, so a result outlives its first reading.
MOST_READ = 256
READ_SECONDS = 120.0
UNREAD_SECONDS = 3600.0

Result = dict[str, Any] | bytes
"""JSON, or a protobuf message."""


class Gone(Refusal):
    """A result or session that is no longer kept. The SDK then submits a sample again, or stops a heartbeat."""

    status = 410


class Futures:
    """One session's futures. An id is made of sequence numbers, so a repeated request finds the first one."""

    def __init__(self, most_unfinished: int, make_room: Callable[[], None] = lambda: None) -> None:
        """`make_room` is called whenever a result is added."""
        self.bytes = 0
        self._make_room = make_room
        self._most_unread = most_unfinished + MOST_READ  # A whole queue may finish at once, with refusals besides.
        self._tasks: dict[str, asyncio.Task[Result]] = {}
        self._cancellable: set[str] = set()
        self._unread: OrderedDict[str, float] = OrderedDict()
        self._read: OrderedDict[str, float] = OrderedDict()

    def __contains__(self, id: str) -> bool:
        return id in self._tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def start(
        self,
        id: str,
        work: Callable[[], Awaitable[Result]],
        *,
        cancellable: bool = False,
        within: AbstractContextManager[None] | None = None,
    ) -> dict[str, Any]:
        """Starts the work, unless its id is known. `within` is entered at once, and left when the work has ended."""
        if id not in self._tasks:
            stack = ExitStack()
            stack.enter_context(within or nullcontext())
            self._tasks[id] = asyncio.create_task(_outcome(work))
            self._tasks[id].add_done_callback(lambda _: stack.close())
            self._tasks[id].add_done_callback(lambda _: self._finished(id))
            if cancellable:
                self._cancellable.add(id)
        return {"request_id": id}

    async def result(self, id: str) -> Result | None:
        """The result of a request, or None if there is none within one poll."""
        task = self._tasks.get(id)
        if task is None:
            raise Gone(f"The result of {id} is no longer kept. It may have waited too long, or past limits.results_mb.")
        done, _ = await asyncio.wait([task], timeout=POLL_SECONDS)  # Even if it is done, `_finished` must run first.
        if not done:
            return None
        if self._unread.pop(id, None) is not None:
            self._read[id] = time.monotonic()
            self.forget_old()
        return _failure("The request was cancelled.", "user") if task.cancelled() else task.result()

    def cancel(self, id: str) -> None:
        if id in self._cancellable:
            self._tasks[id].cancel()

    def cancel_all(self) -> None:
        for id in self._cancellable:
            self.cancel(id)

    def forget_old(self) -> None:
        for since, most, seconds in (
            (self._read, MOST_READ, READ_SECONDS),
            (self._unread, self._most_unread, UNREAD_SECONDS),
        ):
            while since and (len(since) > most or time.monotonic() - next(iter(since.values())) > seconds):
                self._forget_first(since)

    def forget_one(self) -> None:
        self._forget_first(self._read or self._unread)

    def _forget_first(self, since: OrderedDict[str, float]) -> None:
        id, _ = since.popitem(last=False)
        self.bytes -= _size(self._tasks.pop(id))

    def _finished(self, id: str) -> None:
        self._cancellable.discard(id)
        self._unread[id] = time.monotonic()
        self.bytes += _size(self._tasks[id])
        self.forget_old()
        self._make_room()


def _size(task: asyncio.Task[Result]) -> int:
    result = None if task.cancelled() else task.result()
    return len(result) if isinstance(result, bytes) else 0


async def _outcome(work: Callable[[], Awaitable[Result]]) -> Result:
    """The work's result or failure. On an error status, the SDK would poll again without pause or end."""
    try:
        return await work()
    except TreadleError as error:
        return _failure(str(error), "user")
    except ValidationError as error:
        return _failure("; ".join(f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors()), "user")
    except Exception as error:
        log.exception("A request failed")
        return _failure(f"The server failed with {type(error).__name__}. Its log has the details.", "server")


def _failure(message: str, category: str) -> Result:
    return {"error": shortened(message), "category": category}
