"""The protocol of environments, and the simplest one."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from treadle.chat.response_format import ANY_FORMAT, ResponseFormat
from treadle.rewards import Grader
from treadle.types import Message, Task

CALL_DEADLINE: ContextVar[asyncio.Timeout | None] = ContextVar("deadline", default=None)


@dataclass(frozen=True)
class Opening:
    """A first prompt that offers tools. Without tools, `reset` can return the prompt itself."""

    prompt: str | list[Message]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Action:
    """What the model wrote in one turn."""

    text: str
    tokens: list[int]
    finished: bool
    """False if the turn was cut off at its limit, which also ends the episode."""
    format: ResponseFormat = field(default=ANY_FORMAT, repr=False, compare=False)

    @property
    def reply(self) -> str:
        """The text without its reasoning, however the model marks that."""
        return self.format.without_reasoning(self.text)


@dataclass(frozen=True, kw_only=True)
class Step:
    """An environment's reply to an action."""

    reward: float | None = 0.0
    """The episode's reward is the sum over its steps. None marks the episode as ungraded."""
    observation: str | list[Message] | None = None
    """What the model sees next: text is a user message. None ends the episode."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Named parts of the reward, for the metrics."""
    error: str | None = None
    """Why the reward is None."""
    reason: str = "stop"
    """What ended the episode, if this step ends it."""
    answer: str | None = None
    """What the run's `reward` should grade if the episode ends here. The default is the model's last turn."""
    counts: dict[str, int] = field(default_factory=dict)
    """Events to count, such as `tool_calls`. Each has a metric."""


class Environment(Protocol):
    """One episode. It is made for a task, used once and closed."""

    async def reset(self) -> str | list[Message] | Opening: ...

    async def step(self, action: Action) -> Step: ...

    async def close(self) -> None: ...


EnvironmentFactory = Callable[[Task], Environment]


class PromptEnvironment:
    """The task's prompt and one answer, with no reward."""

    def __init__(self, task: Task) -> None:
        self._task = task

    async def reset(self) -> Opening:
        return Opening(self._task.prompt, self._task.tools)

    async def step(self, action: Action) -> Step:
        return Step()

    async def close(self) -> None:
        pass


class Graded:
    """Another environment, with a grader's score of the last turn added to its rewards."""

    def __init__(self, task: Task, grader: Grader, environment: EnvironmentFactory) -> None:
        self._task, self._grader, self._inner = task, grader, environment(task)

    async def reset(self) -> str | list[Message] | Opening:
        return await self._inner.reset()

    async def step(self, action: Action) -> Step:
        step = await self._inner.step(action)
        self._last = action, action.text if step.answer is None else step.answer
        if step.reward is None or (action.finished and step.observation is not None):
            return step
        return await self._graded(step, action.finished)

    async def cut_short(self) -> Step:
        """The grade of an episode that a limit ended. Left at 0, it could beat a wrong answer."""
        return await self._graded(Step(), finished=False)

    async def _graded(self, step: Step, finished: bool) -> Step:
        if deadline := CALL_DEADLINE.get():  # Rewards have deadlines of their own, which leave out time spent in line.
            deadline.reschedule(None)
        action, answer = self._last
        grade = await self._grader.grade(
            answer, self._task, finished=finished, tokens=action.tokens, format=action.format
        )
        reward = None if grade.reward is None else (step.reward or 0.0) + grade.reward
        return replace(step, reward=reward, rewards=step.rewards | grade.parts, error=grade.error)

    async def close(self) -> None:
        await self._inner.close()


class SingleTurn(Graded):
    """The task's prompt, one answer, and its grade."""

    def __init__(self, task: Task, grader: Grader) -> None:
        super().__init__(task, grader, PromptEnvironment)
