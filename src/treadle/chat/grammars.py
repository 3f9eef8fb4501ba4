"""Grammars that hold a reply to a JSON schema, a pattern or a tool call, in llguidance's form of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.chat.core import Chat, call_example
from treadle.chat.messages import Tools
from treadle.chat.tool_calls import parse_calls

# Left to choose its spacing, a weak model can write blanks until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXAMPLE_ARGUMENTS = re.compile(r'\{\s*"code"\s*:\s*"\.\.\."\s*\}')
_HERMES = '<tool_call>{"name": "tool_name", "arguments": ', "}</tool_call>"


def json_grammar(chat: Chat, opening: str, schema: Mapping[str, Any], tools: Tools = None) -> str:
    """JSON of this schema, or else a call to one of `tools`.

    `opening` is the mark of reasoning that the template has written, which the model may finish first.
    """
    rules = ["reply: answer | call" if tools else "reply: answer", f"answer: {json_rule(schema)}"]
    return _with_reasoning(chat, opening, [*rules, *(_call_rules(chat, tools) if tools else ())])


def answer_grammar(chat: Chat, opening: str, start: str, rule: str) -> str:
    """An answer that fits the Lark `rule`, between the mark `start` and any that the template ends it with."""
    before, after = (literal_rule(chat, mark) for mark in (start, chat.response_format.marks[0].answer_end))
    return _with_reasoning(chat, opening, [f"reply: {before} answer {after}", f"answer: {rule}"])


def call_grammar(chat: Chat, opening: str, tools: Sequence[Mapping[str, Any]]) -> str:
    return _with_reasoning(chat, opening, ["reply: call", *_call_rules(chat, tools)])


def _call_rules(chat: Chat, tools: Sequence[Mapping[str, Any]]) -> list[str]:
    """One call. It is in the model's own form if that has JSON arguments, and otherwise in the Hermes form."""
    around = _EXAMPLE_ARGUMENTS.split(call_example(chat))
    if len(around) != 2 or not parse_calls("{}".join(around), None, chat.response_format).calls:
        around = [*_HERMES]
    rules = []
    for at, function in enumerate(tool["function"] for tool in tools):
        before, after = (literal_rule(chat, text.replace("tool_name", function["name"])) for text in around)
        schema = {"type": "object", "additionalProperties": False} | (function.get("parameters") or {})
        rules += [f"call{at}: {before} arguments{at} {after}", f"arguments{at}: {json_rule(schema)}"]
    return [f"call: {' | '.join(f'call{at}' for at in range(len(tools)))}", *rules]


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def _with_reasoning(chat: Chat, opening: str, lines: list[str]) -> str:
    rules = "\n".join(lines)
    end = next((marks.end for marks in chat.response_format.marks if marks.start == opening), None)
    if end is None:
        return f"start: reply\n{rules}"
    if end in chat.tokenizer.get_added_vocab():
        return f"start: /(?s:.*)/ {literal_rule(chat, end)} /\\n{{0,2}}/ reply\n{rules}"
    return f"start: thought /\\n{{0,2}}/ reply\nthought[lazy]: /(?s:.*)/ {json.dumps(end)}\n{rules}"


def literal_rule(chat: Chat, text: str) -> str:
    """A Lark rule for exactly this text. An added token is named by its id, as no text would match it."""
    added = {token: id for token, id in chat.tokenizer.get_added_vocab().items() if token.strip() and token in text}
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})", text) if added else [text]
    return " ".join(f"<[{added[p]}]>" if p in added else json.dumps(p, ensure_ascii=False) for p in pieces if p)
