"""Checks text and chat prompts, and adds the configured text to them."""

import re
from typing import Any

from treadle.data.chats import is_message, read_chat
from treadle.data.columns import Cell, fold
from treadle.data.readers.json_rows import parse_cell
from treadle.data.rows import plain
from treadle.errors import TreadleError
from treadle.types import Message

Prompt = str | list[Message]

_ALWAYS_CHATS = ("messages", "conversations")
_CHAT_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](?:role|content|(?=.*["']from["']\s*:\s*["'](?i:human|user)["'])(?:from|value))["']\s*:"""
    r".*\}\s*\]\s*",
    re.DOTALL,
)


def read_prompt(cell: Cell, row_place: str) -> Prompt:
    where, prompt = f"{row_place}, column {cell.column!r}", cell.value
    if _is_blank(prompt):
        raise TreadleError(f"{where}: the prompt is empty. Fill it in or remove the row.")
    if isinstance(prompt, str):
        if fold(cell.column) not in _ALWAYS_CHATS and not _CHAT_AS_TEXT.fullmatch(prompt):
            return prompt
        prompt = parse_cell(prompt, where)
    if not isinstance(prompt, list):
        raise TreadleError(f"{where}: a prompt must be text or a list of messages, not {prompt!r:.60}.")
    prompt = read_chat(prompt, where)
    if not any(message["role"] == "user" and not _is_blank(message["content"]) for message in prompt):
        raise TreadleError(f"{where}: the prompt is empty, as no user message has content. Add one or remove the row.")
    return prompt


def read_replies(cell: Cell | None, row_place: str) -> list[Message]:
    """The messages in an answer column. Any other answer has none."""
    if cell is None:
        return []
    where, value = f"{row_place}, column {cell.column!r}", cell.value
    if isinstance(value, str) and _CHAT_AS_TEXT.fullmatch(value) and re.search(r"""["']assistant["']""", value):
        value = parse_cell(value, where)
    items = value if isinstance(value, list) else [value]
    return read_chat(items, where) if any(map(is_message, items)) else []


def read_tools(cell: Cell | None, row_place: str) -> list[dict[str, Any]] | None:
    if cell is None or _is_blank(cell.value):
        return None
    where = f"{row_place}, column {cell.column!r}"
    tools = parse_cell(cell.value, where) if isinstance(cell.value, str) else cell.value
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise TreadleError(f"{where}: expected a list of tool schemas, not {tools!r:.60}. Mend or rename the column.")
    if fold(cell.column) == "functions":  # OpenAI's first form of tools.
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return plain(tools) or None


def around_question(prompt: Prompt, before: str = "", after: str = "") -> Prompt:
    """Adds text to a text prompt, or to the last user message of a chat."""
    if isinstance(prompt, str):
        return before + prompt + after
    last = max(index for index, message in enumerate(prompt) if message["role"] == "user")
    return [*prompt[:last], _surround(prompt[last], before, after), *prompt[last + 1 :]]


def with_system(prompt: Prompt, system: str) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[0]["role"] == "system":  # Many chat templates allow only one.
        return [_surround(messages[0], before=f"{system}\n\n"), *messages[1:]]
    return [{"role": "system", "content": system}, *messages]


def _surround(message: Message, before: str = "", after: str = "") -> Message:
    def parts(text: str) -> list[dict[str, str]]:
        return [{"type": "text", "text": text}] if text else []

    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": before + content + after}
    return {**message, "content": parts(before) + content + parts(after)}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value) or (isinstance(value, str) and not value.strip())
