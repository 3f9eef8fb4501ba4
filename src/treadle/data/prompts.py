"""Checks text and chat prompts, and adds the configured text to them."""

import re
from typing import Any

from treadle.data.columns import Cell, fold
from treadle.data.json_rows import parse_cell
from treadle.data.rows import plain
from treadle.errors import TreadleError, suggest
from treadle.types import Message

Prompt = str | list[Message]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)
_EXAMPLE = '{"role": "user", "content": "..."}'


def read_prompt(cell: Cell, row_place: str) -> Prompt:
    where, prompt = f"{row_place}, column {cell.column!r}", cell.value
    if _is_blank(prompt):
        raise TreadleError(f"{where}: the prompt is empty. Fill it in or remove the row.")
    if isinstance(prompt, str):
        if fold(cell.column) != "messages" and not _CHAT_AS_TEXT.fullmatch(prompt):
            return prompt
        prompt = parse_cell(prompt, where)
    if not isinstance(prompt, list):
        raise TreadleError(f"{where}: a prompt must be text or a list of messages, not {prompt!r:.60}.")
    for number, message in enumerate(prompt, 1):
        _check_message(message, f"{where}, message {number}")
    if not any(message["role"] == "user" and not _is_blank(message["content"]) for message in prompt):
        raise TreadleError(f"{where}: the prompt is empty, as no user message has content. Add one or remove the row.")
    return plain(prompt)


def read_replies(cell: Cell | None, row_place: str) -> list[Message]:
    """The messages in an answer column. Any other answer has none."""
    if cell is None or not isinstance(cell.value, list):
        return []
    if not any(isinstance(message, dict) and "role" in message for message in cell.value):
        return []
    for number, message in enumerate(cell.value, 1):
        _check_message(message, f"{row_place}, column {cell.column!r}, message {number}")
    return plain(cell.value)


def read_tools(cell: Cell | None, row_place: str) -> list[dict[str, Any]] | None:
    if cell is None or _is_blank(cell.value):
        return None
    where = f"{row_place}, column {cell.column!r}"
    tools = parse_cell(cell.value, where) if isinstance(cell.value, str) else cell.value
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise TreadleError(f"{where}: expected a list of tool schemas, not {tools!r:.60}. Mend or rename the column.")
    return plain(tools) or None


def with_suffix(prompt: Prompt, suffix: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + suffix
    last = max(index for index, message in enumerate(prompt) if message["role"] == "user")
    return [*prompt[:last], _surround(prompt[last], after=suffix), *prompt[last + 1 :]]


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


def _check_message(message: Any, where: str) -> None:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise TreadleError(f"{where}: a message must look like {_EXAMPLE}, not {message!r:.60}.")
    if role not in _ROLES:
        raise TreadleError(f"{where}: unknown role {role!r}. {suggest(role, _ROLES)}")
    content = message.get("content")
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    only_calls_tools = content is None and role == "assistant" and message.get("tool_calls")
    if not (isinstance(content, str) or is_parts or only_calls_tools):
        raise TreadleError(f'{where}: "content" must be text or a list of typed parts, not {content!r:.60}.')


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value) or (isinstance(value, str) and not value.strip())
