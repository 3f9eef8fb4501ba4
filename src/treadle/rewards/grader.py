"""Grades answers with the configured mix of rewards."""

import asyncio
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Self

from pydantic import ValidationError

from treadle.chat.response_format import ANY_FORMAT, ResponseFormat
from treadle.errors import TreadleError
from treadle.rewards.built_in import F1, Exact, Regex
from treadle.rewards.choice import Choice
from treadle.rewards.config import DUMPED_CALLABLE, Part, RewardConfig, read_parts
from treadle.rewards.function import FunctionReward
from treadle.rewards.gym import Gym
from treadle.rewards.math_reward import Math
from treadle.rewards.reward import Attempt, Reward, Ungraded, refuse_unknown_options
from treadle.runtime.plugins import choose
from treadle.runtime.threads import LoopThread
from treadle.types import Grade, Task

_BUILT_IN: dict[str, type[Reward]] = {
    "math": Math,
    "exact": Exact,
    "f1": F1,
    "regex": Regex,
    "choice": Choice,
    "gym": Gym,
}


class Grader:
    """Loads every reward at once, so that a mistake shows before a model loads.

    Rewards run on the grader's own event loop. That is why any number of loops and threads can share one grader.
    """

    def __init__(self, config: RewardConfig) -> None:
        try:
            parts = read_parts(config)
        except ValueError as error:
            raise TreadleError(f"reward: {error}") from error
        self._weights = {part.name: part.weight for part in parts}
        self._rewards: dict[str, Reward] = {}
        for part in parts:
            with _naming(part.name):
                self._rewards[part.name] = _load(part)
        self._loop = LoopThread("grader")

    def check(self, tasks: Sequence[Task]) -> None:
        """Raises TreadleError if a reward cannot work with this data."""
        for name, reward in self._rewards.items():
            with _naming(name):
                reward.check(tasks)

    async def grade(
        self,
        completion: str,
        task: Task,
        *,
        finished: bool = True,
        tokens: Sequence[int] = (),
        format: ResponseFormat = ANY_FORMAT,
    ) -> Grade:
        """`finished` is false for an answer that was cut off. `tokens` are its ids, for rewards written for TRL.

        `format` is a `Chat.response_format`, which says where reasoning lies. The default knows the usual marks.
        """
        return await self._loop.run(self._grade(Attempt(completion, task, finished, tuple(tokens), format)))

    def close(self) -> None:
        """Cancels the calls to `grade` that are still running, and ends all workers."""
        self._loop.close()
        for reward in self._rewards.values():
            reward.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _grade(self, attempt: Attempt) -> Grade:
        results = await asyncio.gather(*(_score(reward, attempt) for reward in self._rewards.values()))
        named = dict(zip(self._rewards, results, strict=True))
        scores = {name: result for name, result in named.items() if isinstance(result, float)}
        parts = {name: scores.get(name) for name in named}
        if errors := [f"{name}: {result}" for name, result in named.items() if name not in scores]:
            return Grade(None, parts, "; ".join(errors))
        return Grade(sum(self._weights[name] * score for name, score in scores.items()), parts)


async def _score(reward: Reward, attempt: Attempt) -> float | str:
    """The score, or the reason that there is none."""
    try:
        return await reward.score(attempt)
    except Ungraded as error:
        return str(error)
    except TimeoutError:
        return f"timed out after {reward.timeout:g} s"
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return "the function raised CancelledError"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _load(part: Part) -> Reward:
    timeout = {} if part.timeout is None else {"timeout": part.timeout}
    if callable(part.use):
        return FunctionReward(part.use, part.options, **timeout)
    if part.use.startswith(DUMPED_CALLABLE):
        raise TreadleError(f"{part.use} was passed from Python and cannot be loaded by name. Give it as file.py:name.")
    chosen = choose("reward", part.use, _BUILT_IN)
    if part.use not in _BUILT_IN:
        return FunctionReward(chosen, part.options, **timeout)
    refuse_unknown_options(part.options, inspect.signature(chosen).parameters)
    try:
        return chosen(**part.options, **timeout)
    except ValidationError as error:
        first = error.errors()[0]
        raise TreadleError(f"{first['loc'][0]} = {first['input']!r}: {first['msg']}.") from error


@contextlib.contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        yield
    except TreadleError as error:
        raise TreadleError(f"Reward {part!r}: {error}") from error
