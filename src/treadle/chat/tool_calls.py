"""Finds the tool calls in a model's text. Nothing is ever guessed."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from treadle.chat.call_syntaxes import NAME, Known, Syntax, ToolCall, read_json_calls, read_python_calls
from treadle.chat.response_format import ANY_FORMAT, ResponseFormat
from treadle.chat.scanner import Scanner
from treadle.errors import suggest

Schemas = Sequence[Mapping[str, Any]] | None

_BARE_JSON = re.compile(r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)"')
_BARE_PYTHON = re.compile(rf"\s*\[\s*({NAME})\(")


@dataclass
class Parsed:
    text: str = ""
    """What stands outside the calls."""
    attempts: list[ToolCall | str] = field(default_factory=list)
    """Each call as it came, or what is wrong with it, in words for the model."""
    end: int = 0
    """Where the last of them ends."""

    @property
    def calls(self) -> list[ToolCall]:
        return [attempt for attempt in self.attempts if isinstance(attempt, ToolCall)]

    @property
    def faults(self) -> list[str]:
        return [attempt for attempt in self.attempts if isinstance(attempt, str)]


def parse_calls(text: str, tools: Schemas = None, format: ResponseFormat = ANY_FORMAT) -> Parsed:
    """Splits text into tool calls and the rest. One not in `tools` is a fault; one inside reasoning is no call."""
    known = {function["name"]: function for function in (tool.get("function", tool) for tool in tools or ())}
    at = format.after_reasoning(text)
    parsed = Parsed(text[:at])
    found = _bare_call(text, at, known) or _next_call(text, at, format)
    while found:
        start, syntax = found
        attempts, end = _read(text, start, syntax, known)
        parsed.text += text[at : start if attempts else end]
        if attempts:
            parsed.attempts = parsed.attempts + attempts
            parsed.end = end
        at = end
        found = _next_call(text, end, format)
    parsed.text += text[at:]
    if parsed.attempts:
        parsed.text = parsed.text.strip()
    return parsed


def plain_length(text: str, format: ResponseFormat = ANY_FORMAT) -> int:
    """How much of a text that is still growing surely belongs to no call."""
    start = format.after_reasoning(text)
    if text[start:].lstrip()[:1] in ("{", "[", ""):
        return start
    if found := _next_call(text, start, format):
        return len(text[: found[0]].rstrip())
    openers = [syntax.opener for syntax in format.syntaxes]
    tail = range(max(start, len(text) - max(map(len, openers))), len(text))
    doubtful = (at for at in tail if any(opener.startswith(text[at:]) for opener in openers))
    return len(text[: next(doubtful, len(text))].rstrip())


def call_json(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def write_call(call: ToolCall) -> str:
    """A call as text, in the Hermes form."""
    return f"<tool_call>{call_json(call)}</tool_call>"


def _bare_call(text: str, at: int, known: Known) -> tuple[int, Syntax] | None:
    """Where a call with no opener starts, and its syntax. Llama's are so, and are the whole of a reply."""
    if _BARE_JSON.match(text, at):
        return at, Syntax("", read_json_calls)
    python = _BARE_PYTHON.match(text, at)
    return (at, Syntax("", read_python_calls)) if python and python[1] in known else None


def _next_call(text: str, at: int, format: ResponseFormat) -> tuple[int, Syntax] | None:
    opener = _openers(format).search(text, at)
    return opener and (opener.start(), next(each for each in format.syntaxes if each.opener == opener[0]))


@cache
def _openers(format: ResponseFormat) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(syntax.opener) for syntax in format.syntaxes))


def _read(text: str, start: int, syntax: Syntax, known: Known) -> tuple[list[ToolCall | str], int]:
    scanner = Scanner(text, start + len(syntax.opener))
    try:
        calls = syntax.read(scanner, known)
        if syntax.closer:
            scanner.close(syntax.closer)
    except (ValueError, RecursionError, MemoryError) as error:
        closer = syntax.closer or "</function>"
        end = text.find(closer, start + len(syntax.opener))
        return [f"The tool call is malformed: {error}."], len(text) if end < 0 else end + len(closer)
    return [_known_or_fault(call, known) for call in calls], scanner.at


def _known_or_fault(call: ToolCall, known: Known) -> ToolCall | str:
    if not known or call.name in known:
        return call
    return f"There is no tool {call.name[:80]!r}. {suggest(call.name[:80], known)}"
