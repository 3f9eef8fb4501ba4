"""Learns how a template takes and writes tool calls, and proves that what it writes is read back as it was."""

import json
import re
from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from treadle.chat.call_syntaxes import NAME, Syntax, ToolCall, learnt_syntax
from treadle.chat.messages import make_call
from treadle.chat.response_format import ResponseFormat
from treadle.chat.template import ASKED, TAG, Template, mark, shared_start
from treadle.chat.tool_calls import parse_calls
from treadle.types import Message

_TEXT = {"type": "string", "description": "Text."}
_PROPERTIES = {"city": _TEXT, "days": {"type": "integer", "description": "A number."}, "code": _TEXT}
VALUE = mark("value")
LAST_ARGUMENTS = {"code": VALUE}
CALLS = [ToolCall(mark("first"), {"city": "12", "days": 3}), ToolCall(mark("second"), LAST_ARGUMENTS)]
RESULTS = [mark("result0"), mark("result1")]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": call.name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
        },
    }
    for call in CALLS
]
_SHORT_ID = "call0000"
_LONG_ID = "call_" + "0" * 23


@dataclass(frozen=True)
class CallForm:
    """How a template writes tool calls, if it writes them itself."""

    text_arguments: bool
    """Whether it wants arguments as JSON text."""
    several: bool
    """Whether a turn can hold more than one call."""
    short_ids: bool = False
    syntax: Syntax | None = None
    """Its own, if it is not in the table."""
    after_value: str = ""
    """A pattern for what it writes between the last value of `LAST_ARGUMENTS` and the end of the calls."""
    stop: int | None = None
    example: str = ""
    readable: bool = True


def learn_calls(template: Template, format: ResponseFormat, stops: Set[int], inside: Set[int]) -> CallForm | None:
    """Probes how the template writes calls. Returns None if it leaves calls or their results out."""
    unreadable = None
    for several, text_arguments in product((True, False), (False, True)):
        calls = CALLS if several else CALLS[1:]
        turn = _turn(template, calls, text_arguments, _SHORT_ID)
        if turn is None:
            continue
        form = CallForm(text_arguments, several, short_ids=_turn(template, calls, text_arguments, _LONG_ID) is None)
        for syntax in (None, _learn_syntax(template, turn, calls, stops, format.marks[0].end)):
            own = replace(format, syntaxes=(syntax, *format.syntaxes)) if syntax else format
            parsed = parse_calls(turn, TOOLS, own)
            if parsed.attempts == calls:
                after = [token for token in template.control_tokens(turn[parsed.end :]) if token not in inside]
                single = _turn(template, CALLS[1:], text_arguments, _SHORT_ID) or turn
                example = single[format.after_reasoning(single) : parse_calls(single, TOOLS, own).end]
                return replace(
                    form,
                    syntax=syntax,
                    after_value=re.sub(rf"{_SHORT_ID}\d", ".+?", re.escape(turn[: parsed.end].rpartition(VALUE)[2])),
                    stop=next((token for token in after if token in stops), after[0] if after else None),
                    example=_for_people(example),
                )
        unreadable = unreadable or replace(form, readable=False, example=_for_people(turn))
    return unreadable


def lists_tools(template: Template, tools: list[dict[str, Any]]) -> bool:
    return CALLS[0].name in template.tried([ASKED], tools, prompt_model=True)


def _turn(template: Template, calls: list[ToolCall], text_arguments: bool, id: str) -> str | None:
    """What it writes from the start of a turn with these calls, up to their first result."""
    made = [
        make_call(f"{id}{at}", call.name, json.dumps(call.arguments) if text_arguments else call.arguments)
        for at, call in enumerate(calls)
    ]
    results: list[Message] = [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": result}
        for call, result in zip(made, RESULTS, strict=False)
    ]
    messages = [ASKED, {"role": "assistant", "content": "", "tool_calls": made}, *results]
    whole = template.tried(messages, TOOLS, prompt_model=True)
    turn = whole[shared_start(template.tried([ASKED], TOOLS, prompt_model=True), whole) :].partition(RESULTS[0])[0]
    shown = VALUE in turn and all(call.name in turn for call in calls)
    return turn if shown and all(result["content"] in whole for result in results) else None


def _learn_syntax(
    template: Template, turn: str, calls: list[ToolCall], stops: Set[int], reasoning_end: str
) -> Syntax | None:
    """The syntax of a turn's calls, from the text around each name and its JSON arguments."""
    gaps, at = [], 0
    for call in calls:
        arguments = re.compile(_loosely(json.dumps(call.arguments, separators=(",", ":")))).search(turn, at)
        if arguments is None or call.name not in turn[at : arguments.start()]:
            return None
        before, _, after = turn[at : arguments.start()].rpartition(call.name)
        gaps.append((before, after))
        at = arguments.end()
    before = gaps[0][0].rpartition(reasoning_end)[2]
    after_name = gaps[0][1]
    rest = turn[at:]
    opener = TAG.search(before)
    if opener is None:
        return None
    decoded = [template.tokenizer.decode([stop]).strip() for stop in stops]
    stop_texts = [text for text in decoded if text in rest]
    first_tag = TAG.search(rest)
    end = min(map(rest.index, stop_texts), default=first_tag.end() if first_tag else 0)
    between = _loosely(gaps[1][0]) if gaps[1:] else ""
    return learnt_syntax(opener[0], _loosely(before[opener.end() :]), _loosely(after_name), between, rest[:end].strip())


def _loosely(text: str) -> str:
    """A pattern for the text, with any spacing between its words and signs, and any name, id or number."""
    words = re.findall(rf"{TAG.pattern}|\w+|\S", text)
    varying = {call.name for call in CALLS} | {f"{_SHORT_ID}0", f"{_SHORT_ID}1", "0", "1"}
    return r"\s*".join(["", *(NAME if word in varying else re.escape(word) for word in words), ""])


def _for_people(turn: str) -> str:
    return re.sub(f"{CALLS[0].name}|{CALLS[1].name}", "tool_name", turn).replace(VALUE, "...").strip()
