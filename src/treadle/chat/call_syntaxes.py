"""The ways in which models write tool calls. Each has an opener of its own, so one table serves every model."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.chat.scanner import JSON, Scanner

Known = Mapping[str, Mapping[str, Any]]
"""The schema of each function that is on offer, by its name."""

NAME = r"[\w.:/-]{1,200}"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Syntax:
    opener: str
    read: Callable[[Scanner, Known], list[ToolCall]]
    """Starts after the opener. It returns nothing if that turns out to be plain text."""
    closer: str = ""


def read_json_calls(text: Scanner, known: Known) -> list[ToolCall]:
    calls: list[ToolCall] = []
    while not calls or text.take(r"[;\s]*(?=\{)"):
        value = text.json()
        for each in value if isinstance(value, list) and value else [value]:
            if not isinstance(each, dict) or not isinstance(each.get("name"), str):
                raise ValueError('it must be an object with a "name" and "arguments"')
            if each.keys() - {"name", "type", "id"} and not each.keys() & {"arguments", "parameters"}:
                raise ValueError('its arguments belong in "arguments"')
            calls.append(checked_call(each["name"], each.get("arguments", each.get("parameters", {}))))
    return calls


def read_python_calls(text: Scanner, known: Known) -> list[ToolCall]:
    """`[f(a=1), g()]`, or one call after another."""

    def call() -> ToolCall:
        name = text.expect(rf"({NAME})\(", "it must be a list of calls with named arguments")[1]
        return checked_call(name, text.pairs("=", r"\)"))

    if text.take(r"\[(?!\s*\])"):
        return [call() for _ in text.items(r"\]")]
    calls = [call()]
    while text.take(rf"[,;]?\s*(?={NAME}\()"):
        calls.append(call())
    return calls


def checked_call(name: str, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):  # OpenAI's form, which some models copy.
        arguments = JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it escapes half a character") from None
    return ToolCall(name, arguments)


def _any(text: Scanner, known: Known) -> list[ToolCall]:
    """Reads calls in any of the forms that several families put inside the same tags."""
    if text.take("<function="):
        return _qwen(text, known)
    if text.peek(r"<[^<>]*?invoke name="):
        return _invocations(text, known)
    if text.peek(rf"\[?\s*{NAME}\("):
        return read_python_calls(text, known)
    if name := text.take(rf"({NAME})\s*(?=<arg_key>|</tool_call>|\Z)"):
        return [_tagged(text, known, name[1], r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>", "</arg_value>")]
    return read_json_calls(text, known)


def _qwen(text: Scanner, known: Known) -> list[ToolCall]:
    name = text.expect(r"([^>\n]*)>", "the function needs a name")[1].strip()
    if text.peek(r"\{"):
        call = checked_call(name, text.json())
    else:
        call = _tagged(text, known, name, r"<parameter=(?P<key>[^>\n]*)>\n?", r"\n?</parameter>")
    text.expect("</function>", "</function> must follow its parameters")
    return [call]


def _invocations(text: Scanner, known: Known) -> list[ToolCall]:
    calls: list[ToolCall] = []
    while invoke := text.take(r'<([^<>/]*?)invoke name="([^"]*)">'):
        space = re.escape(invoke[1])
        opener = rf'<{space}parameter name="(?P<key>[^"]*)"(?: string="(?P<string>\w+)")?>'
        calls.append(_tagged(text, known, invoke[2], opener, f"</{space}parameter>"))
        text.expect(f"</{space}invoke>", f"</{invoke[1]}invoke> must follow its parameters")
    if not calls:
        raise ValueError("it invokes nothing")
    return calls


def _tagged(text: Scanner, known: Known, name: str, opener: str, closer: str) -> ToolCall:
    """Reads a call whose arguments are in tags. Those hold text, so the tag or the schema says what is JSON."""
    properties = (known.get(name, {}).get("parameters") or {}).get("properties") or {}
    arguments = {}
    while found := text.take(f"{opener}(?P<value>.*?){closer}"):
        key = found["key"].strip()
        value = found["value"]
        said = found.groupdict().get("string")
        is_text = said == "true" if said else _takes_text(properties.get(key), value)
        arguments[key] = value if is_text else _typed(value)
    return checked_call(name, arguments)


def _takes_text(schema: Any, value: str) -> bool:
    if not schema or not isinstance(schema, Mapping):
        return True
    options = [option for option in schema.get("anyOf") or schema.get("oneOf") or [schema] if isinstance(option, dict)]
    kinds = str([option.get("type") for option in options])
    if "null" in kinds and value in ("null", "None"):
        return False
    return "string" in kinds or any(value in (option.get("enum") or ()) for option in options)


def _typed(value: str) -> Any:
    """The literal that an argument spells. Any other stays text, for the tool to refuse."""
    text = Scanner(value)
    try:
        typed = text.literal()
    except ValueError:
        return value
    return typed if text.take(r"\Z") else value


def _mistral(text: Scanner, known: Known) -> list[ToolCall]:
    if name := text.take(rf"({NAME})\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{{))"):
        return [checked_call(name[1], text.json())]
    return read_json_calls(text, known)


def _granite(text: Scanner, known: Known) -> list[ToolCall]:
    calls = read_json_calls(text, known)
    text.take(r"<\|/tool_call\|>")  # Phi has the same opener, and closes it.
    return calls


def _gemma(text: Scanner, known: Known) -> list[ToolCall]:
    name = text.expect(rf"call:({NAME})\{{", "it must be written call:name{arguments}")[1]
    return [checked_call(name, text.pairs(":", r"\}"))]


def _harmony(text: Scanner, known: Known) -> list[ToolCall]:
    """Reads a call of gpt-oss, which names the function before the channel or after it."""
    header = text.take(rf"({NAME})(?:[\w ]|<\|channel\|>|<\|constrain\|>){{0,60}}<\|message\|>")
    return [checked_call(header[1], text.json())] if header else []


def _deepseek_tag(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', '▁')}{_BAR}>"


def _deepseek(text: Scanner, known: Known) -> list[ToolCall]:
    calls: list[ToolCall] = []
    between = _deepseek_tag("tool sep")
    while not calls or text.peek(_deepseek_tag("tool call begin")):
        header = rf"{_deepseek_tag('tool call begin')}(?:function{between}({NAME})\s*```json|({NAME}){between})"
        name = text.expect(header, "a call must begin with the function's name")
        calls.append(checked_call(name[1] or name[2], text.json()))
        text.take("```")
        text.close(_deepseek_tag("tool call end"))
    return calls


def learnt_syntax(opener: str, before_name: str, after_name: str, between: str, closer: str) -> Syntax:
    """The syntax of a template that writes a name, then JSON arguments. The middle three are patterns."""

    def read(text: Scanner, known: Known) -> list[ToolCall]:
        name = text.expect(f"{before_name}({NAME}?){after_name}", "a call must begin with the function's name")
        calls = [checked_call(name[1], text.json())]
        while between and (later := text.take(f"{between}({NAME}?){after_name}")):
            calls.append(checked_call(later[1], text.json()))
        return calls

    return Syntax(opener, read, closer)


SYNTAXES = (
    Syntax("<tool_call>", _any, "</tool_call>"),  # Hermes, Qwen, GLM, Granite 4, SmolLM3.
    Syntax("<function=", _qwen),
    Syntax("<|python_tag|>", _any),  # Llama.
    Syntax("<|tool_call|>", _granite),
    Syntax("[TOOL_CALLS]", _mistral),
    Syntax("<|tool_call_start|>", _any, "<|tool_call_end|>"),  # LFM.
    Syntax("<function_calls>", _any, "</function_calls>"),  # OLMo.
    Syntax("<|tool_call>", _gemma, "<tool_call|>"),
    Syntax("<start_function_call>", _gemma, "<end_function_call>"),
    *(Syntax(f"{at}to=functions.", _harmony) for at in ("", "<|channel|>commentary ", "<|channel|>analysis ")),
    Syntax(_deepseek_tag("tool calls begin"), _deepseek, _deepseek_tag("tool calls end")),
    *(
        Syntax(f"<{tag}>", _invocations, f"</{tag}>")
        for tag in (f"{_BAR}DSML{_BAR} calls", f"{_BAR}DSML{_BAR}function_calls", "atem:function_calls")
    ),
    Syntax("<minimax:tool_call>", _invocations, "</minimax:tool_call>"),
)
