"""Prompts and stop strings as clients send them."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from pydantic_core import PydanticSerializationError, to_json

from treadle.chat_api.refusals import Refusal
from treadle.types import Message

INLINE_BYTES = 4096
BYTES_PER_TOKEN = 64
"""Far more than real text has. Longer text is refused unread, since tokenizing megabytes takes gigabytes."""


class TooLong(Refusal):
    """A prompt that was refused by its size in bytes."""


def _plain_call(call: Any) -> dict[str, Any]:
    """Clients send arguments as JSON text, and templates take them as an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call needs a function with a name")
    arguments = function.get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']} must be a JSON object")
    return call | {"function": {"name": function["name"], "arguments": arguments}}


def _plain_message(message: Message) -> Message:
    """Text parts are joined. Any other field is the chat template's business."""
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list):
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported in content")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or (content is None and role == "assistant")):
        raise ValueError("a message needs a role, and text as its content")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        raise ValueError("tool_calls must be a list")
    plain = message | {"content": content or "", "tool_calls": [_plain_call(call) for call in calls] or None}
    return {name: value for name, value in plain.items() if value is not None}


Messages = Annotated[list[Annotated[dict[str, Any], AfterValidator(_plain_message)]], Field(min_length=1)]
TokenIds = list[Annotated[int, Field(strict=True, ge=0, lt=2**31)]]
StopStrings = tuple[Annotated[str, Field(min_length=1)], ...]


async def tokenized(encode: Callable[..., list[int]], *prompt: object, max_tokens: int) -> list[int]:
    """`encode(*prompt)`, on a thread if it would hold up the event loop."""
    try:
        size = len(to_json(prompt))
    except PydanticSerializationError as error:
        raise Refusal(f"The prompt is not valid Unicode, or nests too deeply: {error}") from error
    if size <= INLINE_BYTES:
        return encode(*prompt)
    if size > max_tokens * BYTES_PER_TOKEN:
        raise TooLong(f"A prompt of {size} bytes is over the limit of {max_tokens} tokens (limits.tokens).")
    return await asyncio.to_thread(encode, *prompt)
