"""Records an episode in the form that rewards read."""

from treadle.chat import as_messages
from treadle.chat.tool_calls import parse_calls
from treadle.rewards.reward import Attempt, EpisodeTokens
from treadle.rollout.environment import Action, Opening, Step
from treadle.types import Message, Task


class AttemptRecorder:
    """An episode's messages, with tool calls parsed, and where the model's turns lie among its tokens."""

    def __init__(self, task: Task, opening: Opening) -> None:
        self._task = task
        self._tools = opening.tools
        self._messages: list[Message] = [*as_messages(opening.prompt)]
        self._opened = len(self._messages)
        self._turns: list[slice] = []
        self._places: list[int] = []
        self._last: tuple[Action, Step]

    def add_turn(self, action: Action, step: Step) -> None:
        self._last = action, step
        start = len(action.context)
        self._turns.append(slice(start, start + len(action.tokens)))
        self._places.append(len(self._messages))
        self._messages.append(self._as_message(action))
        if action.finished and step.observation:
            self._messages += as_messages(step.observation)

    def attempt(self, finished: bool) -> Attempt:
        """The last turn's answer. `finished` is false if a limit ended the episode."""
        action, step = self._last
        answer = action.text if step.answer is None else step.answer
        # With tools, an answer that was not submitted is just the model's last turn less its calls.
        is_other = step.reason == "submitted" if self._tools else answer != action.text
        episode = EpisodeTokens([*action.context, *action.tokens], self._turns, self._places, self._tools, is_other)
        return Attempt(
            completion=answer,
            task=self._task,
            finished=finished,
            tokens=action.tokens,
            format=action.format,
            messages=self._messages,
            version=action.version,
            opened=self._opened,
            episode=episode if action.context else None,
        )

    def _as_message(self, action: Action) -> Message:
        parsed = parse_calls(action.text, self._tools, action.format) if self._tools else None
        if parsed is None or not parsed.calls:
            return {"role": "assistant", "content": action.text}
        calls = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in parsed.calls]
        return {"role": "assistant", "content": parsed.text, "tool_calls": calls}
