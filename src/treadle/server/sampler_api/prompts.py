"""Prompts and stop strings as clients send them."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from pydantic_core import PydanticSerializationError, to_json

from treadle.server.refusals import Refusal
from treadle.types import Message

INLINE_BYTES = 4096
BYTES_PER_TOKEN = 64
"""Far more than real text has. Longer text is refused unread, since tokenizing megabytes takes gigabytes."""


def _plain_message(message: Message) -> Message:
    """Text parts are joined. Any other field is the chat template's business."""
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list):
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported in content")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
        raise ValueError("a message needs a role, and text as its content")
    return {name: value for name, value in message.items() if value is not None} | {"content": content or ""}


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
        raise Refusal(f"A prompt of {size} bytes is over the limit of {max_tokens} tokens (limits.tokens).")
    return await asyncio.to_thread(encode, *prompt)
