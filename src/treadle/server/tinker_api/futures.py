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
MOST_READ, READ_SECONDS = 256, 120.0
UNREAD_SECONDS = 3600.0

Result = dict[str, Any] | bytes
"""JSON, or a protobuf message."""


class Gone(Refusal):
    """On this status the SDK submits a sample again, or stops a heartbeat."""

    status = 410


class Futures:
    """One session's. An id is made of its request's sequence numbers, so a repeated request finds the first one."""

    def __init__(self, most_unfinished: int, make_room: Callable[[], None] = lambda: None) -> None:
        """`make_room` is called whenever a result is added."""
        self.bytes, self._make_room = 0, make_room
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
        """`within` is entered at once, and left when the work has ended."""
        if id not in self._tasks:
            (stack := ExitStack()).enter_context(within or nullcontext())
            self._tasks[id] = asyncio.create_task(_outcome(work))
            self._tasks[id].add_done_callback(lambda _: stack.close())
            self._tasks[id].add_done_callback(lambda _: self._finished(id))
            if cancellable:
                self._cancellable.add(id)
        return {"request_id": id}

    async def result(self, id: str) -> Result | None:
        """None if there is none yet."""
        if (task := self._tasks.get(id)) is None:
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
        self.bytes -= _size(self._tasks.pop(since.popitem(last=False)[0]))

    def _finished(self, id: str) -> None:
        self._cancellable.discard(id)
        self._unread[id] = time.monotonic()
        self.bytes += _size(self._tasks[id])
        self.forget_old()
        self._make_room()


def _size(task: asyncio.Task[Result]) -> int:
    return len(result) if not task.cancelled() and isinstance(result := task.result(), bytes) else 0


async def _outcome(work: Callable[[], Awaitable[Result]]) -> Result:
    """A failure is a result too: the SDK would poll an error status again, without pause or end."""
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
