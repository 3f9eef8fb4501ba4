"""The protocol of environments, and the simplest one."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from treadle.chat import Tools, as_messages
from treadle.chat.response_format import ANY_FORMAT, ResponseFormat
from treadle.chat.tool_calls import parse_calls
from treadle.rewards import Grader
from treadle.rewards.reward import Attempt
from treadle.rollout.peers import grade_or_hold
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
    version: int = field(default=0, repr=False, compare=False)
    """Of the policy that wrote its last token."""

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
    notes: dict[str, str] = field(default_factory=dict)
    """Text to keep with the episode, such as the reason for a reward."""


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
        self._messages: list[Message] = [*as_messages(task.prompt)]
        self._tools: Tools = None

    async def reset(self) -> str | list[Message] | Opening:
        first = await self._inner.reset()
        opening = first if isinstance(first, Opening) else Opening(first)
        self._messages, self._tools = [*as_messages(opening.prompt)], opening.tools
        return first

    async def step(self, action: Action) -> Step:
        step = await self._inner.step(action)
        self._last = action, action.text if step.answer is None else step.answer
        self._messages.append(self._as_message(action))
        if goes_on := action.finished and step.observation is not None:
            self._messages += as_messages(step.observation or [])
        if step.reward is None or goes_on:
            return step
        return await self._graded(step, action.finished)

    async def cut_short(self) -> Step:
        """The grade of an episode that a limit ended. Left at 0, it could beat a wrong answer."""
        return await self._graded(Step(), finished=False)

    async def _graded(self, step: Step, finished: bool) -> Step:
        if deadline := CALL_DEADLINE.get():  # Rewards have deadlines of their own, which leave out time spent in line.
            deadline.reschedule(None)
        action, answer = self._last
        attempt = Attempt(answer, self._task, finished, action.tokens, action.format, self._messages, action.version)
        grade = await grade_or_hold(self._grader, attempt)
        reward = None if grade.reward is None else (step.reward or 0.0) + grade.reward
        rewards, notes, counts = step.rewards | grade.parts, step.notes | grade.notes, step.counts | grade.counts
        return replace(step, reward=reward, error=grade.error, rewards=rewards, notes=notes, counts=counts)

    def _as_message(self, action: Action) -> Message:
        if not (self._tools and (parsed := parse_calls(action.text, self._tools, action.format)).calls):
            return {"role": "assistant", "content": action.text}
        calls = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in parsed.calls]
        return {"role": "assistant", "content": parsed.text, "tool_calls": calls}

    async def close(self) -> None:
        await self._inner.close()


class SingleTurn(Graded):
    """The task's prompt, one answer, and its grade."""

    def __init__(self, task: Task, grader: Grader) -> None:
        super().__init__(task, grader, PromptEnvironment)
