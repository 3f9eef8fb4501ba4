"""Grades answers with the configured mix of rewards."""

import asyncio
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Self

from pydantic import ValidationError

from treadle.chat.response_format import ANY_FORMAT, ResponseFormat
from treadle.errors import TreadleError
from treadle.rewards.built_in import F1, Exact, Regex
from treadle.rewards.choice import Choice
from treadle.rewards.config import Part, RewardConfig, read_parts
from treadle.rewards.functions.function import FunctionReward
from treadle.rewards.functions.hosted import HostedReward
from treadle.rewards.gym import Gym
from treadle.rewards.judge import Judge
from treadle.rewards.math_reward import Math
from treadle.rewards.reward import Attempt, Reward, RunFacts, Ungraded, Verdict, refuse_unknown_options
from treadle.runtime.threads import LoopThread
from treadle.types import Grade, Task
from treadle.usercode import children
from treadle.usercode.blame import LONGEST_MESSAGE, describe, raised_at
from treadle.usercode.plugins import choose, names_file
from treadle.usercode.pool import sharing_workers

_BUILT_IN: dict[str, type[Reward]] = {
    "math": Math,
    "exact": Exact,
    "f1": F1,
    "regex": Regex,
    "choice": Choice,
    "gym": Gym,
    "judge": Judge,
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
        self._loop = LoopThread("grader")
        with sharing_workers(), contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for part in parts:
                with _naming(part.name):
                    self._rewards[part.name] = _load(part)
            on_failure.pop_all()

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
        return (await grade_attempts(self, [Attempt(completion, task, finished, tuple(tokens), format)]))[0]

    async def grade_group(self, completions: Sequence[str], task: Task) -> list[Grade]:
        """Several answers to one task, for rewards that compare them."""
        return await grade_attempts(self, [Attempt(completion, task, True, ()) for completion in completions])

    def close(self) -> None:
        """Cancels the calls to `grade` that are still running, and ends all workers."""
        self._loop.close()
        for reward in self._rewards.values():
            reward.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        children.disown()

        async def by(reward: Reward) -> list[Verdict]:
            batches = [attempts] if reward.sees_group and attempts else [[attempt] for attempt in attempts]
            return [each for some in await asyncio.gather(*(_verdicts(reward, b) for b in batches)) for each in some]

        by_reward = await asyncio.gather(*map(by, self._rewards.values()))
        return [self._weighed(dict(zip(self._rewards, own, strict=True))) for own in zip(*by_reward, strict=True)]

    def _weighed(self, verdicts: dict[str, Verdict]) -> Grade:
        parts = {name: verdict.score for name, verdict in verdicts.items()}
        scores = [self._weights[name] * score for name, score in parts.items() if score is not None]
        errors = [f"{name}: {v.error}" for name, v in verdicts.items() if v.error and not (v.optional and scores)]

        def named(kind: str) -> dict[str, Any]:
            return {f"{name}/{key}": each for name, v in verdicts.items() for key, each in getattr(v, kind).items()}

        reward, error = (None, "; ".join(errors)) if errors else (sum(scores), None)
        return Grade(reward, parts | named("details"), error, named("notes"), named("counts"))


async def grade_attempts(grader: Grader, attempts: Sequence[Attempt]) -> list[Grade]:
    """The attempts are one group."""
    return await grader._loop.run(grader._grade(attempts))


def group_rewards(grader: Grader) -> list[str]:
    """The names of the rewards that must see a whole group."""
    return [name for name, reward in grader._rewards.items() if reward.sees_group]


def tell_facts(grader: Grader, facts: RunFacts) -> None:
    for reward in grader._rewards.values():
        reward.facts = facts


async def _verdicts(reward: Reward, attempts: Sequence[Attempt]) -> list[Verdict]:
    try:
        return await reward.verdicts(attempts)
    except Ungraded as error:
        reason = str(error)[: 2 * LONGEST_MESSAGE]
    except TimeoutError as error:
        place = raised_at(error) if isinstance(reward, FunctionReward) else ""
        reason = f"timed out after {reward.timeout * len(attempts):g} s{place}"
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        reason = "the function raised CancelledError"
    except Exception as error:
        reason = describe(error)
    return [Verdict(None, reason)] * len(attempts)


def _load(part: Part) -> Reward:
    timeout = {} if part.timeout is None else {"timeout": part.timeout}
    if callable(part.use):
        return FunctionReward(part.use, part.options, **timeout)
    if names_file(part.use):
        return HostedReward(part.use, part.options, **timeout)
    chosen = choose("reward", part.use, _BUILT_IN)
    if part.use not in _BUILT_IN:
        return FunctionReward(chosen, part.options, **timeout)
    refuse_unknown_options(part.options, inspect.signature(chosen).parameters)
    try:
        return chosen(**part.options, **timeout)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"].startswith("missing"):
            raise TreadleError(f"{first['loc'][0]} is required.") from error
        raise TreadleError(f"{first['loc'][0]} = {first['input']!r:.200}: {first['msg']}.") from error


@contextlib.contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        yield
    except TreadleError as error:
        raise TreadleError(f"Reward {part!r}: {error}") from error
