"""Tools for a chat template that leaves them out: described, called and answered in the messages' own text."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.chat.call_syntaxes import ToolCall
from treadle.chat.messages import arguments_of, joined
from treadle.chat.template import Template
from treadle.chat.tool_calls import call_json, write_call
from treadle.types import Message

HERMES_EXAMPLE = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'

CallWriter = Callable[[list[ToolCall]], str]


def describe_tools(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], example: str, role: str
) -> list[Message]:
    """The messages, with the tools in the system message, or for a template that has none, in the first question."""
    schemas = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    description = "\n".join(["You have these tools:", *schemas, f"To use one, write {example}"])
    if not messages or messages[0]["role"] != role:
        return [{"role": role, "content": description}, *messages]
    own = messages[0]["content"]
    first, second = (own, description) if role == "system" else (description, own)
    return [messages[0] | {"content": joined(first, second, "\n\n")}, *messages[1:]]


def write_hermes(calls: list[ToolCall]) -> str:
    return "\n".join(map(write_call, calls))


def own_call_writer(template: Template) -> CallWriter:
    """The writer of calls for a template that expects them in the assistant's text. Its tokens tell the form."""
    tokens = template.tokenizer.get_added_vocab()
    if "<|tool_call_start|>" in tokens or template.mentions("<|tool_list_start|>"):
        return _write_python
    return _write_json_list if template.mentions("<|tool_call|>") else write_hermes


def calls_as_text(message: Message, write: CallWriter) -> Message:
    calls = [ToolCall(call["function"]["name"], arguments_of(call)) for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": joined(message["content"], write(calls), "\n")}


def results_as_text(messages: list[Message]) -> list[Message]:
    """The messages, with each run of results as one user message."""
    written: list[Message] = []
    for previous, message in zip([{"role": ""}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = joined(joined("<tool_response>", message["content"], ""), "</tool_response>", "")
            earlier = written.pop()["content"] if previous["role"] == "tool" else None
            message = {"role": "user", "content": joined(earlier, result, "\n")}
        written.append(message)
    return written


def _write_json_list(calls: list[ToolCall]) -> str:
    return f"<|tool_call|>[{', '.join(map(call_json, calls))}]"


def _write_python(calls: list[ToolCall]) -> str:
    def written(call: ToolCall) -> str:
        arguments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items())
        return f"{call.name}({', '.join(arguments)})"

    return f"<|tool_call_start|>[{', '.join(map(written, calls))}]<|tool_call_end|>"
