"""Reads the tool calls in a model's text: Hermes JSON, Qwen XML and Llama's forms. Nothing is ever guessed."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.chat.response_format import DEFAULT_FORMAT
from treadle.errors import suggest

Schemas = Sequence[Mapping[str, Any]] | None

_OPENERS = ("<tool_call>", "<function=", "<|python_tag|>", "<|tool_call|>")
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>\s*")
_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_BARE_JSON = re.compile(r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)"')
_BARE_PYTHON = re.compile(r"\s*\[\s*(\w+)\(")
_SEPARATOR = re.compile(r"[\s;]*")
_END = re.compile(r"\s*(</tool_call>|\Z)")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass
class Parsed:
    text: str = ""
    """What stands outside the calls."""
    attempts: list[ToolCall | str] = field(default_factory=list)
    """Each call as it came, or what is wrong with it, in words for the model."""

    @property
    def calls(self) -> list[ToolCall]:
        return [attempt for attempt in self.attempts if isinstance(attempt, ToolCall)]

    @property
    def faults(self) -> list[str]:
        return [attempt for attempt in self.attempts if isinstance(attempt, str)]


def parse_calls(text: str, tools: Schemas = None) -> Parsed:
    """With `tools`, a call to any other is a fault. A call inside reasoning is only a thought."""
    known = {function["name"]: function for function in (tool.get("function", tool) for tool in tools or ())}
    at = DEFAULT_FORMAT.after_reasoning(text)
    parsed = Parsed(text[:at])
    while (start := _next_call(text, at, known)) is not None:
        parsed.text += text[at:start]
        try:
            calls, at = _read(text, start, known)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            parsed.attempts.append(f"The tool call is malformed: {error}.")
            end = re.compile("</tool_call>|\\Z" if text.startswith("<tool_call>", start) else "</function>|\\Z")
            at = next(end.finditer(text, start)).end()
            continue
        for call in calls:
            if known and call.name not in known:
                parsed.attempts.append(f"There is no tool {call.name[:80]!r}. {suggest(call.name[:80], known)}")
            else:
                parsed.attempts.append(call)
    parsed.text += text[at:]
    if parsed.attempts:
        parsed.text = parsed.text.strip()
    return parsed


def plain_length(text: str) -> int:
    """How much of a text that is still growing surely belongs to no call."""
    start = DEFAULT_FORMAT.after_reasoning(text)
    if text[start:].lstrip()[:1] in ("{", "[", ""):
        return start
    if opener := _OPENER.search(text, start):
        return len(text[: opener.start()].rstrip())
    tail = range(max(start, len(text) - max(map(len, _OPENERS))), len(text))
    doubtful = (at for at in tail if any(opener.startswith(text[at:]) for opener in _OPENERS))
    return len(text[: next(doubtful, len(text))].rstrip())


def write_call(call: ToolCall) -> str:
    """In the Hermes form."""
    written = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>{written}</tool_call>"


def _next_call(text: str, at: int, known: Mapping[str, Any]) -> int | None:
    if at == DEFAULT_FORMAT.after_reasoning(text):  # Llama's calls without a marker are the whole of a reply.
        python = _BARE_PYTHON.match(text, at)
        if _BARE_JSON.match(text, at) or (python and python[1] in known):
            return at
    opener = _OPENER.search(text, at)
    return opener.start() if opener else None


def _read(text: str, at: int, known: Mapping[str, Any]) -> tuple[list[ToolCall], int]:
    wrapped = text.startswith("<tool_call>", at)
    if not text.startswith("<function=", at) and (opener := _OPENER.match(text, at)):
        at = opener.end()
    if function := _FUNCTION.match(text, at):
        calls, at = _read_xml(text, function, known)
    elif _BARE_PYTHON.match(text, at) and not wrapped:
        calls, at = list(_read_python(text[at:].strip())), len(text)
    else:
        calls, at = _read_json(text, at)
    if wrapped:
        if (end := _END.match(text, at)) is None:
            raise ValueError("</tool_call> must follow it")
        at = end.end()
    return calls, at


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)


def _skip(text: str, at: int) -> int:
    return next(_SEPARATOR.finditer(text, at)).end()


def _read_json(text: str, at: int) -> tuple[list[ToolCall], int]:
    calls: list[ToolCall] = []
    while not calls or text.startswith("{", _skip(text, at)):
        value, at = _JSON.raw_decode(text, _skip(text, at))
        for each in value if isinstance(value, list) and value else [value]:
            if not isinstance(each, dict) or not isinstance(each.get("name"), str):
                raise ValueError('it must be an object with a "name" and "arguments"')
            if each.keys() - {"name", "type", "id"} and not each.keys() & {"arguments", "parameters"}:
                raise ValueError('its arguments belong in "arguments"')
            calls.append(_call(each["name"], each.get("arguments", each.get("parameters", {}))))
    return calls, at


def _read_xml(text: str, function: re.Match[str], known: Mapping[str, Any]) -> tuple[list[ToolCall], int]:
    name, at = function[1].strip(), function.end()
    arguments: Any = {}
    if text.startswith("{", at):
        arguments, at = _JSON.raw_decode(text, at)
    properties = (known.get(name, {}).get("parameters") or {}).get("properties", {})
    while parameter := _PARAMETER.match(text, at):
        key, at = parameter[1].strip(), parameter.end()
        arguments[key] = _typed(parameter[2], properties.get(key, {}))
    if not text.startswith("</function>", _skip(text, at)):
        raise ValueError("</function> must follow its parameters")
    return [_call(name, arguments)], _skip(text, at) + len("</function>")


def _typed(value: str, schema: Mapping[str, Any]) -> Any:
    """XML has only text, so the schema says whether a value is JSON. One that is not stays text."""
    kinds = [option.get("type", "") for option in schema.get("anyOf", [schema])]
    if not schema or any("string" in kind for kind in kinds):
        return value
    try:
        return _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
    except ValueError:
        return value


def _read_python(source: str) -> Iterator[ToolCall]:
    for node in getattr(ast.parse(source, mode="eval").body, "elts", [None]):
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
            raise ValueError("it must be a list of calls with named arguments")
        if any(keyword.arg is None for keyword in node.keywords):
            raise ValueError("every argument needs a name")
        arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
        yield _call(node.func.id, json.loads(json.dumps(arguments, allow_nan=False)))


def _call(name: str, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):  # OpenAI's form, which some models copy.
        arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    try:
        json.dumps([name, arguments], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it escapes half a character") from None
    return ToolCall(name, arguments)
