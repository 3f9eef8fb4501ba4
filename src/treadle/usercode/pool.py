"""The worker processes of one project, which is a folder of users' files.

All calls share one worker, so that they share its variables, and hundreds can wait at once. If it crashes or stands
still with several calls in hand, nobody knows whose fault that is. So each is made again in a worker of its own.
"""

import asyncio
import atexit
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from treadle.errors import TreadleError
from treadle.usercode.blame import Described, Displaced, describe, raised_at
from treadle.usercode.importing import UsersFile
from treadle.usercode.wire import Call
from treadle.usercode.worker import LOAD_SECONDS, RefusedInWorker, Surroundings, UsersWorker

MOST_ALONE = 16
"""Workers for single calls, and as many again for single episodes. There are fewer if memory is short."""
SLOW_IMPORT_SECONDS = 0.5


@dataclass(frozen=True)
class _Sharing:
    while_waiting: Callable[[], object] = lambda: None
    pools: "dict[Path, _Pool]" = field(default_factory=dict)


_SHARING: ContextVar[_Sharing | None] = ContextVar("sharing", default=None)
REPLAYING: ContextVar[bool] = ContextVar("replaying", default=False)
"""Whether this is the replay of a displaced episode, which gets a worker to itself."""


@contextlib.contextmanager
def replaying(again: bool) -> Iterator[None]:
    before = REPLAYING.get()
    REPLAYING.set(again)
    try:
        yield
    finally:
        REPLAYING.set(before)


@contextlib.contextmanager
def sharing_workers(while_waiting: Callable[[], object] = lambda: None) -> Iterator[None]:
    """The rewards, tools and environments that are opened inside it share a worker if they share a folder.

    `while_waiting` is work that is due anyway. It is done while a worker imports a file that is slow to import.
    """
    before = _SHARING.get()
    _SHARING.set(before or _Sharing(while_waiting))
    try:
        yield
    finally:
        _SHARING.set(before)


def has_worker(reference: str) -> bool:
    """Whether other code in the folder of `file.py:name` runs in a worker, which this code would share."""
    sharing = _SHARING.get()
    pool = sharing.pools.get(UsersFile.named_by(reference)[0].path.parent) if sharing else None
    return pool is not None and bool(pool.users)


class Hosted:
    """What `file.py:name` names, in its project's workers. The parent never imports the file."""

    def __init__(self, reference: str) -> None:
        self.file, self.name = UsersFile.named_by(reference)
        self._sharing = _SHARING.get() or _Sharing()
        folder = self.file.path.parent
        pools = self._sharing.pools
        if folder not in pools or not pools[folder].users:
            pools[folder] = _Pool(f"the code in {folder}")
        self._pool = pools[folder]
        self._pool.users.add(self)

    def examine(self, function: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> Any:
        """Imports the file and waits for `function(file, name, *arguments)`. Whatever goes wrong is a TreadleError."""
        worker = self._pool.shared()
        loading = worker.load(self.file)
        if not wait([loading], SLOW_IMPORT_SECONDS).done:
            self._sharing.while_waiting()
        try:
            loading.result()
            answer = worker.submit(Call(function, (self.file, self.name, *arguments), LOAD_SECONDS))[1].result()
        except RefusedInWorker as error:
            raise TreadleError(error.message) from None
        except TimeoutError as error:
            raise TreadleError(f"{self.file.path} took over {LOAD_SECONDS:g} s to import{raised_at(error)}.") from None
        except (Described, Displaced) as error:
            raise TreadleError(f"{self.file.path} could not be imported: {error}") from None
        self._pool.fit_to_memory(worker)
        return answer

    def wait_for(self, function: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> Any:
        """`function(file, name, *arguments)`, with no time limit, for a caller that has no event loop."""
        return self._pool.shared().submit(Call(function, (self.file, self.name, *arguments), on_main=True))[1].result()

    def repeat_in_new_workers(self, function: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> None:
        self._pool.first_calls.append(Call(function, (self.file, self.name, *arguments), on_main=True))

    def check_sendable(self, options: dict[str, Any]) -> None:
        for name, value in options.items():
            try:
                cloudpickle.dumps(value)
            except Exception as error:
                raise TreadleError(
                    f"{self.name} is named by a file, so it runs in another process, and the option {name!r} cannot be "
                    f"copied there ({describe(error)}). Pass {self.name} itself, in place of its name."
                ) from error

    async def ask(self, call: Call) -> Any:
        """Makes a call in the shared worker, and if that is lost, again in a worker of its own."""
        with contextlib.suppress(Displaced):
            return await (await self.shared()).ask(call)
        try:
            async with self._loaded(self._pool.alone(self._pool.calls)) as worker:
                return await worker.ask(replace(call, on_main=True))
        except Displaced as error:
            raise Described(f"Crash: its process was lost{error}") from None

    async def shared(self) -> UsersWorker:
        worker = self._pool.shared()
        await self._load(worker)
        return worker

    def for_one_episode(self) -> contextlib.AbstractAsyncContextManager[UsersWorker]:
        return self._loaded(self._pool.alone(self._pool.episodes))

    def close(self) -> None:
        self._pool.users.discard(self)
        if not self._pool.users:
            self._pool.close()

    @contextlib.asynccontextmanager
    async def _loaded(self, lease: contextlib.AbstractAsyncContextManager[UsersWorker]) -> AsyncIterator[UsersWorker]:
        async with lease as worker:
            await self._load(worker)
            yield worker

    async def _load(self, worker: UsersWorker) -> None:
        for step in (*worker.first_calls, worker.load(self.file)):
            if not step.done() or step.exception():
                try:
                    await asyncio.wrap_future(step)
                except Described:
                    worker.stop()  # The next call tries it again.
                    raise


class _Pool:
    def __init__(self, title: str) -> None:
        self._title = title
        self._surroundings = Surroundings()
        self._lock = threading.Lock()
        self._shared: UsersWorker | None = None
        self._idle: list[UsersWorker] = []
        self._all: list[UsersWorker] = []
        self._closed = False
        self.users: set[Hosted] = set()
        self.first_calls: list[Call] = []
        # Apart, since an episode that has a worker may wait for a reward that needs one.
        self.calls = _Slots()
        self.episodes = _Slots()
        atexit.register(self.close)

    def shared(self) -> UsersWorker:
        with self._lock:
            if self._shared is None or not self._shared.usable:
                self._shared = self._start(alone=False)
            return self._shared

    @contextlib.asynccontextmanager
    async def alone(self, slots: "_Slots") -> AsyncIterator[UsersWorker]:
        async with slots.taken():
            with self._lock:
                self._idle = [worker for worker in self._idle if worker.usable]
                worker = self._idle.pop() if self._idle else self._start(alone=True)
            try:
                yield worker
            finally:
                with self._lock:
                    if worker.idle and slots.waiting:
                        self._idle.append(worker)
                    else:
                        worker.stop()

    def fit_to_memory(self, worker: UsersWorker) -> None:
        with contextlib.suppress(psutil.Error):  # It has just ended.
            each = max(psutil.Process(worker.pid).memory_info().rss, 1)
            room = psutil.virtual_memory().available // 4 // each
            self.calls.size = self.episodes.size = max(1, min(MOST_ALONE, room))

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            self._closed = True
        for worker in self._all:
            worker.stop()
        for worker in self._all:
            worker.join()

    def _start(self, alone: bool) -> UsersWorker:
        if self._closed:
            raise RuntimeError(f"The workers for {self._title} are closed.")
        worker = UsersWorker(self._title, self._surroundings, self.first_calls, alone=alone)
        self._all = [*(each for each in self._all if not each.join(0)), worker]
        return worker


class _Slots:
    """A semaphore that several event loops can share."""

    def __init__(self) -> None:
        self.size = MOST_ALONE
        self._taken = 0
        self._lock = threading.Lock()
        self.waiting: deque[Future[None]] = deque()

    @contextlib.asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        turn: Future[None] = Future()
        with self._lock:
            self.waiting.append(turn)
            self._hand_out()
        try:
            await asyncio.wrap_future(turn)
            yield
        finally:
            with self._lock:
                if not turn.cancel():  # It had been given a slot.
                    self._taken -= 1
                self._hand_out()

    def _hand_out(self) -> None:
        while self.waiting and self._taken < self.size:
            turn = self.waiting.popleft()
            if turn.set_running_or_notify_cancel():
                self._taken += 1
                turn.set_result(None)
