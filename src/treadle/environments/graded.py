"""Adds the run's reward to an environment's."""

from dataclasses import replace

from treadle.chat import Tools, as_messages
from treadle.chat.tool_calls import parse_calls
from treadle.rewards import Grader
from treadle.rewards.reward import Attempt, EpisodeTokens
from treadle.rollout.environment import CALL_DEADLINE, Action, EnvironmentFactory, Opening, PromptEnvironment, Step
from treadle.rollout.guarded import Guarded
from treadle.rollout.peers import grade_or_hold
from treadle.types import Message, Task


class Graded:
    """Another environment, with a grader's score of the last turn added to its rewards."""

    def __init__(self, task: Task, grader: Grader, environment: EnvironmentFactory) -> None:
        self._task, self._grader, self._inner = task, grader, Guarded(environment, task)
        self._messages: list[Message] = [*as_messages(task.prompt)]
        self._tools: Tools = None
        self._opened = len(self._messages)
        self._turns: list[slice] = []
        self._places: list[int] = []

    async def reset(self) -> str | list[Message] | Opening:
        first = await self._inner.reset()
        opening = first if isinstance(first, Opening) else Opening(first)
        self._messages, self._tools = [*as_messages(opening.prompt)], opening.tools
        self._opened = len(self._messages)
        return first

    async def step(self, action: Action) -> Step:
        step = await self._inner.step(action)
        self._last = action, step
        self._turns.append(slice(len(action.context), len(action.context) + len(action.tokens)))
        self._places.append(len(self._messages))
        self._messages.append(self._as_message(action))
        if goes_on := action.finished and step.observation is not None:
            self._messages += as_messages(step.observation or [])
        if step.reward is None or goes_on:
            return step
        return await self._graded(step, action.finished)

    async def cut_short(self) -> Step:
        """The grade of an episode that a limit ended. Left at 0, it could beat a wrong answer."""
        step = await self._inner.cut_short() or Step()
        return step if step.reward is None else await self._graded(step, finished=False)

    async def _graded(self, step: Step, finished: bool) -> Step:
        if deadline := CALL_DEADLINE.get():  # Rewards have deadlines of their own, which leave out time spent in line.
            deadline.reschedule(None)
        grade = await grade_or_hold(self._grader, self._attempt(finished))
        reward = None if grade.reward is None else (step.reward or 0.0) + grade.reward
        rewards, notes, counts = step.rewards | grade.parts, step.notes | grade.notes, step.counts | grade.counts
        return replace(step, reward=reward, error=grade.error, rewards=rewards, notes=notes, counts=counts)

    def _attempt(self, finished: bool) -> Attempt:
        action, step = self._last
        answer = action.text if step.answer is None else step.answer
        # With tools, an answer that was not submitted is just the model's last turn less its calls.
        is_other = step.reason == "submitted" if self._tools else answer != action.text
        episode = EpisodeTokens([*action.context, *action.tokens], self._turns, self._places, self._tools, is_other)
        return Attempt(
            answer,
            self._task,
            finished,
            action.tokens,
            action.format,
            self._messages,
            action.version,
            self._opened,
            episode if action.context else None,
        )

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
