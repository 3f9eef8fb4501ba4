"""An event loop for coroutines that are given from Python. It outlives one that blocks it or will not be cancelled.

They share state with their caller, so there is no process to replace, as there is for code that is named by a file.
"""

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from treadle.runtime.threads import LoopThread
from treadle.usercode import children
from treadle.usercode.alarms import alarms_diverted
from treadle.usercode.blame import Displaced, Stuck, task_at, thread_at
from treadle.usercode.deadline import WATCH, Watch, raise_in_thread

T = TypeVar("T")

BEAT_SECONDS = 0.2
LEAST_PATIENCE = 1.0
"""A thread can lose the interpreter for a while through no fault of its own."""
REPLAYS = 2
"""How often a displaced job is run again. If all jobs block, each replay costs one more wait."""


@dataclass(eq=False)
class _Job:
    patience: float
    outcome: Future[tuple[Any, BaseException | None]] = field(default_factory=Future)
    task: "asyncio.Task[Any] | None" = None
    wanted: bool = True
    watch: Watch = field(default_factory=Watch)

    def settle(self, value: Any, error: BaseException | None) -> None:
        with contextlib.suppress(InvalidStateError):  # It has been given up.
            self.outcome.set_result((value, error))

    def cancel(self) -> None:
        self.wanted = False
        if self.task:
            self.task.cancel()


_JOB: ContextVar[_Job | None] = ContextVar("job", default=None)


class WatchedLoop:
    """An event loop with a watchdog. A blocked one is left behind with its thread, and a new one takes its place."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._loop = _new_loop(name)
        self._jobs: set[_Job] = set()
        self._owners: weakref.WeakKeyDictionary[asyncio.Task[Any], _Job | None] = weakref.WeakKeyDictionary()
        self._watching = False

    async def run(self, begin: Callable[[], Coroutine[Any, Any, T]], patience: float) -> T:
        """Runs a job that may block for `patience` seconds. When cancelled, it waits for the job to clean up."""
        with alarms_diverted():
            return await self._run(begin, patience)

    async def _run(self, begin: Callable[[], Coroutine[Any, Any, T]], patience: float) -> T:
        job = _Job(max(patience, LEAST_PATIENCE))
        job.outcome.set_running_or_notify_cancel()
        with self._lock:
            host = self._loop
            host.submit(self._work(job, begin))
            self._jobs.add(job)
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="treadle-watch", daemon=True).start()
        try:
            value, error = await asyncio.wrap_future(job.outcome)
        except asyncio.CancelledError:
            assert host.loop is not None
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                host.loop.call_soon_threadsafe(job.cancel)
                await asyncio.wait([asyncio.wrap_future(job.outcome)], timeout=job.patience)
            raise
        finally:
            with self._lock:
                self._jobs.discard(job)
        if error is not None:
            raise error
        return value

    def close(self) -> None:
        self._loop.close()

    async def _work(self, job: _Job, begin: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        job.task = task = asyncio.current_task()
        assert task is not None
        self._owners[task] = job
        task.get_loop().set_task_factory(self._owned_task)
        _JOB.set(job)
        WATCH.set(job.watch)
        try:
            value = await begin() if job.wanted and not job.outcome.done() else None
            job.settle(value, None)
        except BaseException as error:
            job.settle(None, error)

    def _owned_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = _JOB.get()
        return task

    def _watch(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            with self._lock:
                loop = self._loop.loop
                if not self._jobs or loop is None or loop.is_closed():
                    self._watching = False
                    return
            beat = threading.Event()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._give_up_overdue, beat)
            running = asyncio.current_task(loop)
            since = time.monotonic()
            while not beat.wait(BEAT_SECONDS) and not loop.is_closed():
                current = asyncio.current_task(loop)
                if current is not running:
                    running = current
                    since = time.monotonic()
                elif self._replace_if_blocked(running, time.monotonic() - since):
                    break

    def _give_up_overdue(self, beat: threading.Event) -> None:
        beat.set()
        with self._lock:
            jobs = list(self._jobs)
        for job in jobs:
            if job.task and job.watch.is_overdue():
                job.settle(None, Stuck(task_at(job.task)))
                children.end(children.still_running(job.watch.started))

    def _replace_if_blocked(self, running: "asyncio.Task[Any] | None", seconds: float) -> bool:
        culprit = self._owners.get(running) if running else None
        if culprit and culprit.task is running and not culprit.watch.deadlines:
            return False  # It is in a sampler, which has no limit.
        with self._lock:
            suspects = [culprit] if culprit else self._jobs
            if not suspects or seconds < max(job.patience for job in suspects):
                return False
            old = self._loop
            jobs = self._jobs
            self._loop = _new_loop(self._name)
            self._jobs = set()
        place = thread_at(old.thread)
        forked = children.of_thread(old.thread, younger=seconds + 3 * BEAT_SECONDS)
        for job in jobs:
            job.settle(None, Stuck(place) if culprit in (job, None) else Displaced(place))
        old.close(wait=False)
        raise_in_thread(old.thread, SystemExit)
        children.end(forked | children.still_running(culprit.watch.started if culprit else []))
        return True


def _new_loop(name: str) -> LoopThread:
    return LoopThread(name, new_loop=children.NotingLoop)
