"""What a whole answer must be: one of some texts, JSON of a schema, or a match of a pattern."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from llguidance import regex_to_lark

from treadle.chat.core import Chat, end_of_turn
from treadle.chat.grammars import answer_grammar, json_rule, literal_rule
from treadle.chat.matchers import grammar_accepts, matcher_for
from treadle.chat.template import ASKED
from treadle.errors import BadGrammar
from treadle.types import SamplingParams

REMEMBERED_CHOICES = 2**14
REMEMBERED_LISTS = 256


@dataclass(frozen=True)
class Constraint:
    """The form that an answer must have. One of the three fields is set."""

    choices: tuple[str, ...] = ()
    schema: str | None = None
    """As JSON text, whose order of properties is the answer's."""
    pattern: str | None = None

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any]) -> Constraint:
        return cls(schema=json.dumps(schema, ensure_ascii=False))

    def sampling(self, chat: Chat, prompt: Sequence[int], params: SamplingParams) -> SamplingParams:
        """`params` for an answer to `prompt` that keeps to this, and then ends the model's turn.

        Where the template has opened reasoning, the model finishes that freely first.
        """
        opening = chat.opening(prompt)
        start = "" if _prompt_opens_answer(chat, prompt) else chat.response_format.marks[0].answer_start
        params = replace(params, stop_ids=params.stop_ids or (end_of_turn(chat),))
        if opening or not self.choices:
            return replace(params, grammar=_grammar(chat, self, opening, start))
        choices = _tokenized(chat, self.choices, start)
        # The stop token takes none of the room that a choice needs.
        max_tokens = params.max_tokens
        if max(map(len, choices)) == max_tokens:
            max_tokens += 1
        return replace(params, choices=choices, max_tokens=max_tokens)

    def check(self, chat: Chat, prompt: Sequence[int], params: SamplingParams, limit_key: str) -> None:
        """Raises BadGrammar unless it can be enforced within `params`, whose `max_tokens` came from `limit_key`."""
        for choice in self.choices:
            if stop := next((stop for stop in params.stop if stop in choice), None):
                raise BadGrammar(f"The choice {choice!r:.80} holds the stop string {stop!r}. Remove one of them.")
        limit = params.max_tokens
        params = self.sampling(chat, prompt, params)
        for choice, tokens in zip(self.choices, params.choices, strict=False):
            if len(tokens) > limit:
                needed = max(map(len, params.choices))
                raise BadGrammar(
                    f"The choice {choice!r:.80} takes {len(tokens)} tokens, so it would always be cut off. "
                    f"Raise {limit_key} from {limit} to {needed}."
                )
        matcher = matcher_for(chat, params) if params.grammar else None
        if matcher:
            forced = matcher.take_forced(limit)
            if len(forced) == limit and forced[-1] not in chat.stop_ids:
                raise BadGrammar(f"Every answer is over {limit} tokens, so it would be cut off. Raise {limit_key}.")

    def allows(self, chat: Chat, text: str) -> bool:
        """Whether the model could give this very text as its answer."""
        if self.choices:
            return text in self.choices
        return grammar_accepts(chat, f"start: {self._rule(chat)}", frozenset({end_of_turn(chat)}), text)

    def _rule(self, chat: Chat) -> str:
        if self.schema is not None:
            return json_rule(json.loads(self.schema))
        if self.pattern is not None:
            return f"/{regex_to_lark(self.pattern, 'd')}/"  # A model should not count in other scripts' digits.
        return " | ".join(literal_rule(chat, choice) for choice in self.choices)


def _prompt_opens_answer(chat: Chat, prompt: Sequence[int]) -> bool:
    start = chat.response_format.marks[0].answer_start
    return bool(start) and chat.decode(prompt[-len(start.encode()) :]).endswith(start)


@lru_cache(REMEMBERED_LISTS)
def _grammar(chat: Chat, constraint: Constraint, opening: str, start: str) -> str:
    return answer_grammar(chat, opening, start, constraint._rule(chat))


@lru_cache(REMEMBERED_LISTS)
def _tokenized(chat: Chat, choices: tuple[str, ...], start: str) -> tuple[tuple[int, ...], ...]:
    end = chat.response_format.marks[0].answer_end
    return tuple(_tokens_of(chat, start + choice + end) for choice in choices)


@lru_cache(REMEMBERED_CHOICES)
def _tokens_of(chat: Chat, text: str) -> tuple[int, ...]:
    """A choice's tokens, in the one spelling that the model has seen and that supervised training teaches."""
    tokens = _as_reply(chat, text) if _spells_replies_apart(chat) else chat.encode_text(text)
    if stop := set(tokens) & set(chat.stop_ids):
        raise BadGrammar(f"The choice {text!r:.80} holds the stop token {chat.decode([*stop])}. Remove it.")
    written = chat.decode(tokens)
    if written.strip() != text.strip():
        raise BadGrammar(f"The model's tokenizer cannot write the choice {text!r:.80}: it becomes {written!r:.80}.")
    return tuple(tokens)


@lru_cache(maxsize=4)
def _spells_replies_apart(chat: Chat) -> bool:
    """Whether text has other tokens in a reply than alone, where some tokenizers put a space before it."""
    return chat.templated and _as_reply(chat, "yes") != chat.encode_text("yes")


def _as_reply(chat: Chat, text: str) -> list[int]:
    """The text's tokens in a reply, unless the template would add to it."""
    ((_, _, reply),) = chat.exchanges([ASKED, {"role": "assistant", "content": text}])
    tokens = reply[:-1] if reply and reply[-1] in chat.stop_ids else reply
    return tokens if chat.decode(tokens) == text else chat.encode_text(text)
