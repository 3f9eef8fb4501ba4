"""A user's function as a reward: whatever it does, the result is a finite score or a reason."""

import asyncio
import contextlib
import inspect
import math
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

from treadle.errors import TreadleError
from treadle.rewards.reward import Attempt, Reward, Ungraded, place
from treadle.rewards.signatures import make_caller
from treadle.runtime.threads import LoopThread, in_thread
from treadle.types import Task

_MAX_THREADS = 16


class FunctionReward(Reward):
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any], timeout: float = 60.0) -> None:
        super().__init__(timeout)
        self._caller = make_caller(function, options)
        self._threads = asyncio.Semaphore(_MAX_THREADS)
        # Coroutines get a loop apart from the grader's, so that one that blocks cannot stop the clock.
        self._loop = LoopThread("reward")

    async def score(self, attempt: Attempt) -> float:
        # The clock starts when the call does, and a call that runs out of time gives up its place.
        async with self._threads, asyncio.timeout(self.timeout) as clock:
            result = await in_thread(lambda: self._call(attempt))
        if inspect.isawaitable(result):
            async with asyncio.timeout_at(clock.when()):
                result = await self._loop.run(_finish(result))
        return _as_score(self._caller.unpack(result))

    def check(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if missing := self._caller.missing_columns(task):
                raise TreadleError(
                    f"{place(task)} has no column {missing[0]!r}, which the function requires. "
                    "Add the column, or give the parameter a default. "
                    f"The row offers: {', '.join(['prompt', 'answer', *task.columns])}."
                )

    def close(self) -> None:
        self._loop.close()

    def _call(self, attempt: Attempt) -> Any:
        with _blame_user_code():
            return self._caller.call(attempt)


async def _finish(result: Awaitable[Any]) -> Any:
    with _blame_user_code():
        return await result


@contextlib.contextmanager
def _blame_user_code() -> Iterator[None]:
    """Keeps a function's own TimeoutError from passing for our deadline, and its sys.exit from ending a loop."""
    try:
        yield
    except Ungraded:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
        where = f" ({Path(theirs[0].filename).name}, line {theirs[0].lineno})" if theirs else ""
        raise Ungraded(f"{type(error).__name__}: {error}{where}") from error


def _as_score(result: object) -> float:
    if result is None:
        raise Ungraded("returned None")
    if isinstance(result, str | bytes) or not isinstance(result, SupportsFloat):
        raise Ungraded(f"returned {result!r:.80}, which is not a number")
    if not math.isfinite(result):
        raise Ungraded(f"returned {float(result)}, which is not finite")
    return float(result)
