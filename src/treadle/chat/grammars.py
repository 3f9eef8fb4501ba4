"""Grammars that hold a reply to a JSON schema or to a tool call. llguidance says which tokens they allow."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from treadle.chat.core import Chat, call_example
from treadle.chat.messages import Tools
from treadle.chat.tool_calls import parse_calls
from treadle.errors import BadGrammar, missing_extra

# Left to choose its spacing, a weak model can write blanks until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXAMPLE_ARGUMENTS = re.compile(r'\{\s*"code"\s*:\s*"\.\.\."\s*\}')
_HERMES = '<tool_call>{"name": "tool_name", "arguments": ', "}</tool_call>"


def json_grammar(chat: Chat, opening: str, schema: Mapping[str, Any], tools: Tools = None) -> str:
    """JSON of this schema, or else a call to one of `tools`.

    `opening` is the mark of reasoning that the template has written, which the model may finish first.
    """
    rules = ["reply: answer | call" if tools else "reply: answer", f"answer: {_json(schema)}"]
    return _with_reasoning(chat, opening, [*rules, *(_call_rules(chat, tools) if tools else ())])


def call_grammar(chat: Chat, opening: str, tools: Sequence[Mapping[str, Any]]) -> str:
    return _with_reasoning(chat, opening, ["reply: call", *_call_rules(chat, tools)])


def _call_rules(chat: Chat, tools: Sequence[Mapping[str, Any]]) -> list[str]:
    """One call. It is in the model's own form if that has JSON arguments, and otherwise in the Hermes form."""
    around = _EXAMPLE_ARGUMENTS.split(call_example(chat))
    if len(around) != 2 or not parse_calls("{}".join(around), None, chat.response_format).calls:
        around = [*_HERMES]
    rules = []
    for at, function in enumerate(tool["function"] for tool in tools):
        before, after = (_literal(chat, text.replace("tool_name", function["name"])) for text in around)
        schema = {"type": "object", "additionalProperties": False} | (function.get("parameters") or {})
        rules += [f"call{at}: {before} arguments{at} {after}", f"arguments{at}: {_json(schema)}"]
    return [f"call: {' | '.join(f'call{at}' for at in range(len(tools)))}", *rules]


class Constraint:
    """Follows one sequence through a grammar."""

    def __init__(self, matcher: Any, vocab: int) -> None:
        self._matcher, self._vocab, self._read = matcher, vocab, 0

    @classmethod
    def of(cls, chat: Chat, grammar: str, stop_ids: frozenset[int]) -> "Constraint":
        try:
            from llguidance import LLMatcher
        except ModuleNotFoundError as error:
            raise missing_extra("Constrained decoding", "server") from error
        if not (stop_ids and chat.tokenizer.is_fast):
            raise BadGrammar("Constrained decoding needs a stop token and a fast tokenizer.")
        constraint = cls(LLMatcher(_tokenizer(chat, stop_ids), grammar, log_level=0), chat.vocab_size)
        constraint.allowed([])
        return constraint

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocab)

    def allowed(self, drawn: Sequence[int]) -> np.ndarray:
        """For each token of the vocabulary, whether it may follow these."""
        self._matcher.consume_tokens(list(drawn[self._read :]))
        self._read, bits = len(drawn), np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise BadGrammar(f"The schema cannot be enforced: {self._matcher.get_error().strip()[:300]}")
        return np.unpackbits(bits, bitorder="little")[: self._vocab].astype(bool)


@lru_cache(maxsize=4)
def _tokenizer(chat: Chat, stop_ids: frozenset[int]) -> Any:
    from llguidance.hf import from_tokenizer

    tokenizer: Any = chat.tokenizer
    return from_tokenizer(tokenizer, max(chat.vocab_size, len(tokenizer)), sorted(stop_ids))


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def _with_reasoning(chat: Chat, opening: str, lines: list[str]) -> str:
    rules = "\n".join(lines)
    end = next((marks.end for marks in chat.response_format.marks if marks.start == opening), None)
    if end is None:
        return f"start: reply\n{rules}"
    if end in chat.tokenizer.get_added_vocab():
        return f"start: /(?s:.*)/ {_literal(chat, end)} /\\n{{0,2}}/ reply\n{rules}"
    return f"start: thought /\\n{{0,2}}/ reply\nthought[lazy]: /(?s:.*)/ {json.dumps(end)}\n{rules}"


def _literal(chat: Chat, text: str) -> str:
    """A token that was added to the vocabulary is named by its id, as no text would match it."""
    added = {token: id for token, id in chat.tokenizer.get_added_vocab().items() if token.strip() and token in text}
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})", text) if added else [text]
    return " ".join(f"<[{added[p]}]>" if p in added else json.dumps(p, ensure_ascii=False) for p in pieces if p)
