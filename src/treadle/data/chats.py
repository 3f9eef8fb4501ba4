"""Reads the messages of published chat layouts: OpenAI's, ShareGPT's, and Alpaca's history."""

import json
from typing import Any

from treadle.chat.messages import REASONING_KEYS, plain_messages
from treadle.data.readers.json_rows import parse_cell
from treadle.data.rows import plain
from treadle.errors import TreadleError, suggest
from treadle.types import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALLING = ("function_call", "tool_call")
_OTHER_NAMES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", *_CALLING), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_SAID_OTHERWISE = ("tool_calls", "function_call", "refusal", *REASONING_KEYS)
_EXAMPLE = '{"role": "user", "content": "..."}'


def is_message(value: Any) -> bool:
    """Whether a value is a chat message. Other records have a `role` or a `from` too, such as a payment's."""
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return any(key in value for key in ("content", *_SAID_OTHERWISE))
    return str(value.get("from")).strip().lower() in (*_ROLES, *_OTHER_NAMES) and bool({"value", "content"} & {*value})


def read_chat(items: list[Any], where: str) -> list[Message]:
    items = [message for item in items for message in _unpaired(item)]
    messages = [_message(plain(item), f"{where}, message {number}") for number, item in enumerate(items, 1)]
    try:
        plain_messages(messages)
    except TreadleError as error:
        raise TreadleError(f"{where}, {error}") from error
    return messages


def read_history(pairs: Any) -> list[Message]:
    """Earlier questions and answers, as LLaMA-Factory's Alpaca files hold them. Anything else gives none."""
    is_pairs = isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    if not is_pairs or not all(isinstance(text, str) for pair in pairs for text in pair):
        return []
    messages: list[Message] = []
    for question, answer in pairs:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def _unpaired(item: Any) -> list[Any]:
    """An item's messages. ms-swift's ShareGPT files hold a question and its reply in one object."""
    if isinstance(item, dict) and item.keys() == {"human", "assistant"}:
        return [{"role": "user", "content": item["human"]}, {"role": "assistant", "content": item["assistant"]}]
    return [item]


def _message(item: Any, where: str) -> Message:
    if isinstance(item, dict) and not {"role", "content"} <= item.keys() and {"from", "value"} & item.keys():
        names = {key: name for key, name in (("from", "role"), ("value", "content")) if name not in item}
        item = {"role": None, "content": None} | {names.get(key, key): value for key, value in item.items()}
        if item["role"] == "tool" and isinstance(item["content"], str):
            item["content"] = _unwrapped(item["content"])
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        raise TreadleError(f"{where}: a message must look like {_EXAMPLE}, not {item!r:.60}.")
    written = item["role"].strip().lower().replace("-", "_")
    role = _OTHER_NAMES.get(written, written)
    content = item.get("content")
    if role not in _ROLES:
        raise TreadleError(f"{where}: unknown role {item['role']!r}. {suggest(item['role'], _ROLES)}")
    message = item | {"role": role}
    if written in _CALLING:
        calls = parse_cell(content, where) if isinstance(content, str) else content
        return message | {"content": "", "tool_calls": plain(calls if isinstance(calls, list) else [calls])}
    calls = item.get("tool_calls")
    if isinstance(calls, str):  # Kept as text, so that a table's column has one type.
        message["tool_calls"] = plain(parse_cell(calls, where)) if calls.strip() else None
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and content is not None and not isinstance(content, str) and not (is_parts and _is_text(content)):
        return message | {"content": json.dumps(content, ensure_ascii=False, default=str)}
    says_more = any(item.get(key) for key in _SAID_OTHERWISE)
    if not (isinstance(content, str) or is_parts or (content is None and role == "assistant" and says_more)):
        raise TreadleError(f'{where}: "content" must be text or a list of typed parts, not {content!r:.60}.')
    return message


def _is_text(parts: list[dict[str, Any]]) -> bool:
    """Whether these are text and image parts. A tool's own list of records may have a `type` too."""
    return bool(parts) and all("text" in str(part["type"]) or "image" in str(part["type"]) for part in parts)


def _unwrapped(result: str) -> str:
    """A tool's result without the tags that the template adds, inside which Hermes's sets store it."""
    inside = result.strip().removeprefix("<tool_response>").removesuffix("</tool_response>")
    return inside.strip() if "tool_response>" not in inside and inside != result.strip() else result
