"""Reasoning and tool calls in a reply: found in the model's text, and kept out of the text that the client sees."""

from dataclasses import dataclass, field
from typing import Any

from treadle.chat import Tools
from treadle.chat.call_syntaxes import ToolCall
from treadle.chat.response_format import ANY_FORMAT, ResponseFormat
from treadle.chat.tool_calls import parse_calls, plain_length
from treadle.types import Message


@dataclass(frozen=True)
class Reply:
    text: str
    calls: list[ToolCall] = field(default_factory=list)
    bad_calls: int = 0
    reasoning: str = ""

    def message(self) -> Message:
        """The reply as a message for a chat template."""
        calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in self.calls]
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        return message | {"tool_calls": calls} if calls else message


class CallStream:
    """Splits streamed text into reasoning, text and tool calls.

    It holds back whatever may belong to a call, and the space around the rest. With no tools, it holds no text.
    """

    def __init__(
        self,
        tools: Tools,
        *,
        parallel: bool = True,
        opening: str = "",
        format: ResponseFormat = ANY_FORMAT,
        reasons: bool = False,
    ) -> None:
        """With `reasons`, reasoning is set apart. `opening` is a `<think>` that the template wrote."""
        self._tools = tools
        self._most = None if parallel else 1
        self._marks = format.marks if reasons else ()
        self._written = opening
        self._format = format
        self._sent = self._thought = 0

    def add(self, text: str) -> tuple[str, str]:
        """The reasoning and the text that can be sent now."""
        self._written += text
        reasoning, answer = self._split(ended=False)
        return self._unsent(reasoning, answer[: plain_length(answer, self._format)].strip() if self._tools else answer)

    def finish(self, text: str) -> tuple[str, str, Reply]:
        """The rest of both, and the whole reply. With no sound call in it, a malformed one stays as text."""
        self._written += text
        reasoning, answer = self._split(ended=True)
        reply = Reply(answer, reasoning=reasoning)
        if self._tools:
            parsed = parse_calls(answer, self._tools, self._format)
            outside = parsed.text if parsed.calls else answer
            reply = Reply(outside.strip(), parsed.calls[: self._most], len(parsed.faults), reasoning)
        return *self._unsent(reasoning, reply.text), reply

    def _split(self, *, ended: bool) -> tuple[str, str]:
        """The reasoning and the answer so far. Until the text ends, neither has what may yet become a mark."""
        text = self._written.lstrip()
        for marks in self._marks:
            if not ended and any(mark.startswith(text) for mark in (marks.start, marks.answer_start)):
                return "", ""
            if marks.answer_start and text.startswith(marks.answer_start):
                return "", text.removeprefix(marks.answer_start).lstrip()
            if text.startswith(marks.start):
                reasoning, closed, answer = text.removeprefix(marks.start).partition(marks.end)
                if not (closed or ended):
                    doubtful = (n for n in range(len(marks.end), 0, -1) if reasoning.endswith(marks.end[:n]))
                    reasoning = reasoning[: len(reasoning) - next(doubtful, 0)]
                undecided = not ended and marks.answer_start.startswith(answer.lstrip())
                return reasoning.strip(), "" if undecided else answer.lstrip().removeprefix(marks.answer_start).lstrip()
        return "", self._written

    def _unsent(self, reasoning: str, text: str) -> tuple[str, str]:
        new = reasoning[self._thought :], text[self._sent :]
        self._thought += len(new[0])
        self._sent += len(new[1])
        return new
