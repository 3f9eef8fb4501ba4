"""Tool calls in a reply: found in the model's text, and kept out of the text that the client sees."""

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

    def message(self) -> Message:
        """As a chat template takes it."""
        calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in self.calls]
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        return message | {"tool_calls": calls} if calls else message


class CallStream:
    """Holds back whatever may belong to a call, and the space around the rest. With no tools, it holds nothing."""

    def __init__(
        self, tools: Tools, *, parallel: bool = True, opening: str = "", format: ResponseFormat = ANY_FORMAT
    ) -> None:
        """`opening` is a `<think>` that the template wrote. It is not sent, but it makes a call a thought."""
        self._tools, self._most = tools, None if parallel else 1
        self._written, self._sent, self._opening, self._format = "", 0, opening, format

    def add(self, text: str) -> str:
        self._written += text
        if not self._tools:
            return self._unsent(self._written)
        plain = plain_length(self._opening + self._written, self._format) - len(self._opening)
        return self._unsent(self._written[:plain].strip())

    def finish(self, text: str) -> tuple[str, Reply]:
        """The rest of the text, and the whole reply. With no sound call in it, a malformed one stays as text."""
        self._written += text
        reply = Reply(self._written)
        if self._tools:
            parsed = parse_calls(self._opening + self._written, self._tools, self._format)
            outside = parsed.text.removeprefix(self._opening) if parsed.calls else self._written
            reply = Reply(outside.strip(), parsed.calls[: self._most], len(parsed.faults))
        return self._unsent(reply.text), reply

    def _unsent(self, text: str) -> str:
        new = text[self._sent :]
        self._sent += len(new)
        return new
