"""Tools for a chat template that knows nothing of them: described, called and answered in the Hermes form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.chat.tool_calls import ToolCall, write_call
from treadle.errors import TreadleError
from treadle.types import Message

HOW_TO_CALL = 'To use one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


def describe_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The messages, with the tools in the system message."""
    schemas = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    description = "\n".join(["You have these tools:", *schemas, HOW_TO_CALL])
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": _joined(messages[0].get("content"), description, "\n\n")}, *messages[1:]]
    return [{"role": "system", "content": description}, *messages]


def calls_as_text(messages: list[Message]) -> list[Message]:
    """The messages, with calls in the assistant's text and each run of results as one user message."""
    written: list[Message] = []
    for previous, message in zip([{"role": ""}, *messages], messages, strict=False):
        content = message.get("content")
        if message["role"] == "tool":
            result = _joined(_joined("<tool_response>", content, ""), "</tool_response>", "")
            earlier = written.pop()["content"] if previous["role"] == "tool" else None
            written.append({"role": "user", "content": _joined(earlier, result, "\n")})
        elif message.get("tool_calls"):
            calls = "\n".join(write_call(_read(call)) for call in message["tool_calls"])
            written.append({"role": message["role"], "content": _joined(content, calls, "\n")})
        else:
            written.append(message)
    return written


def _joined(first: Any, second: Any, between: str) -> Any:
    """Content is text, or a list of parts."""
    if not first or not second:
        return first or second
    if isinstance(first, list) or isinstance(second, list):
        parts = (
            each if isinstance(each, list) else [{"type": "text", "text": each}] for each in (first, between, second)
        )
        return [part for each in parts for part in each if part.get("text") != ""]
    return f"{first}{between}{second}"


def _read(call: Any) -> ToolCall:
    try:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        return ToolCall(function["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (AttributeError, KeyError, ValueError) as error:
        raise TreadleError(f"A tool call needs a name and JSON arguments, and this one is {call!r:.120}.") from error
