"""Prompts and stop strings as clients send them."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from pydantic_core import PydanticSerializationError, to_json

from treadle.chat import Chat, Tools
from treadle.chat.images import image_bytes, images_in, is_image, source_of, without_images
from treadle.chat_api.refusals import Refusal, TooLong
from treadle.errors import TreadleError
from treadle.types import Message

INLINE_BYTES = 4096
BYTES_PER_TOKEN = 64
"""Far more than real text has. Longer text is refused unread, since tokenizing megabytes takes gigabytes."""


def _plain_call(call: Any) -> dict[str, Any]:
    """A client's tool call with its arguments as an object, which is how templates take them."""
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
    """A client's message with its text parts joined. Any other field is the chat template's business."""
    role = message.get("role")
    content = message.get("content")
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


def _seeing_message(message: Message) -> Message:
    """A message with images keeps its parts. Only data URLs are taken, so no client can name a file or an address."""
    content = message.get("content")
    if not isinstance(content, list) or not any(map(is_image, content)):
        return _plain_message(message)
    parts = []
    for part in content:
        if not is_image(part):
            parts.append({"type": "text", "text": _plain_message(message | {"content": [part]})["content"]})
            continue
        try:
            parts.append({"type": "image", "image": image_bytes(source_of(part))})
        except TreadleError as error:
            raise ValueError(f"content takes text parts and images as data URLs. {error}") from error
    return _plain_message(message | {"content": ""}) | {"content": parts}


MessagesWithImages = Annotated[list[Annotated[dict[str, Any], AfterValidator(_seeing_message)]], Field(min_length=1)]
Messages = Annotated[list[Annotated[dict[str, Any], AfterValidator(_plain_message)]], Field(min_length=1)]
TokenIds = list[Annotated[int, Field(strict=True, ge=0, lt=2**31)]]
StopStrings = tuple[Annotated[str, Field(min_length=1)], ...]


async def chat_tokens(chat: Chat, prompt: str | list[Message], tools: Tools, max_tokens: int) -> list[int]:
    images = images_in(prompt)
    if not images:
        return await tokenized(chat.encode, prompt, tools, max_tokens=max_tokens)
    await read_ahead(chat, images, max_tokens)
    # The limit in bytes is for the text alone.
    return await tokenized(lambda *_: chat.encode(prompt, tools), without_images(prompt), tools, max_tokens=max_tokens)


async def read_ahead(chat: Chat, images: Sequence[bytes], max_tokens: int) -> None:
    """Decodes images off the event loop, and no more of them than could fit. The chat remembers their tokens."""
    total = 0
    for image in images:
        total += len(await asyncio.to_thread(lambda each: chat.vision.tokens(each), image))
        if total > max_tokens:
            raise TooLong(f"The images alone are over the limit of {max_tokens} tokens (limits.tokens).")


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
