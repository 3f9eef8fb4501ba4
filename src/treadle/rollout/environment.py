"""The protocol of environments, and the simplest one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from treadle.rewards import Grader
from treadle.types import Message, Task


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


class Environment(Protocol):
    """One episode. It is made for a task, used once and closed."""

    async def reset(self) -> str | list[Message] | Opening: ...

    async def step(self, action: Action) -> Step: ...

    async def close(self) -> None: ...


EnvironmentFactory = Callable[[Task], Environment]


class SingleTurn:
    """The task's prompt, one answer, and a grade."""

    def __init__(self, task: Task, grader: Grader) -> None:
        self._task, self._grader = task, grader

    async def reset(self) -> Opening:
        return Opening(self._task.prompt, self._task.tools)

    async def step(self, action: Action) -> Step:
        grade = await self._grader.grade(action.text, self._task, finished=action.finished, tokens=action.tokens)
        return Step(reward=grade.reward, rewards=grade.parts, error=grade.error)

    async def close(self) -> None:
        pass
