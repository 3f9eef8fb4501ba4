"""Matchers follow an answer through its constraint, and say which tokens may come next.

What a sampler does with one:

1. `matcher_for` gives one for a request. Each sequence, or each branch of a tree of them, has its own `copy`.
2. Before the first draw, and after each, it appends the tokens that `take_forced` returns. They are read like a
   prompt's: no logits and no draw. Each has the log-prob 0.0, the current version and, where those are asked for, the
   top log-probs `[(token, 0.0)]` and no `kept` pairs. Each is streamed, and counts towards `max_tokens`, stop ids and
   stop strings. An answer may end on one, or consist of nothing else, and then the model need not read them. A
   sample's `routes` still has a row for every token but the last, with filler where the model read none.
3. It draws from `treadle.model.allowed.allowed_logits` for the set that `allowed` returns, with that position's usual
   randomness. `top_k` and `top_p` choose among those. Then it calls `advance` with the token.
4. It sets `Sample.allowed` to `report`.

With `params.prompt_allowed`, a sampler scores the prompt by `treadle.model.allowed.allowed_logprobs`, over the sets
that `prompt_allowed.sets_for(positions, targets)` gives. It refuses a request for which `prompt_allowed.fault`
finds one.

Any method may raise `BadGrammar`, which should fail that request alone.
"""

from __future__ import annotations

import copy
import re
import threading
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from treadle.chat.core import Chat
from treadle.errors import BadGrammar
from treadle.types import Allowed, SamplingParams, TokenSet

REMEMBERED_CONSTRAINTS = 256

_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)  # Users did not write the grammar.
_BUILDING_TOKENIZER = threading.Lock()  # It takes a second, and a group's requests all come at once.


class Matcher:
    """The state of one answer under a constraint. It is for one thread at a time."""

    def __init__(self, stop_ids: frozenset[int]) -> None:
        self._stop_ids = stop_ids
        self._history: list[TokenSet | None] = []
        self._next: TokenSet | None = None
        self._ended = False

    def allowed(self) -> TokenSet:
        """The tokens that may come next. Asking again costs nothing, and changes nothing."""
        if self._next is None:
            self._next = self._compute_allowed()
        return self._next

    def advance(self, token: int) -> None:
        """Moves past a token, which must be allowed."""
        allowed = self.allowed()
        if token not in allowed:
            raise BadGrammar(f"The constraint does not allow token {token} after {len(self._history)} others.")
        self._history.append(allowed if len(allowed) > 1 else None)
        self._next = None
        self._ended = token in self._stop_ids
        if not self._ended:
            self._consume(token)

    def take_forced(self, limit: int) -> list[int]:
        """Moves past the tokens that leave no choice, and returns them: at most `limit`, and none after a stop id."""
        tokens: list[int] = []
        while len(tokens) < limit and not self._ended and len(self.allowed()) == 1:
            tokens.append(self.allowed().largest)
            self.advance(tokens[-1])
        return tokens

    def report(self, prompt_tokens: int, answer_tokens: int) -> Allowed:
        """For `Sample.allowed`. The matcher may have gone further than the answer, as when a stop string ends it."""
        return Allowed.of(enumerate(self._history[:answer_tokens], prompt_tokens))

    def copy(self) -> Self:
        """A matcher in the same state that moves by itself. Nothing is compiled again."""
        twin = copy.copy(self)
        twin._history = list(self._history)
        return twin

    def _compute_allowed(self) -> TokenSet:
        raise NotImplementedError

    def _consume(self, token: int) -> None:
        raise NotImplementedError


def matcher_for(chat: Chat, params: SamplingParams) -> Matcher | None:
    """A matcher at the start of an answer, or None if `params` has no constraint.

    A constraint is compiled once and remembered. That can take a second, so call this off the event loop.
    """
    if not params.constrained:
        return None
    stop_ids = frozenset(chat.stop_ids if params.stop_ids is None else params.stop_ids)
    if not stop_ids or not all(0 <= token < chat.vocab_size for token in stop_ids):
        raise BadGrammar("Constrained decoding needs a stop token of the model's, to end the answer with.")
    if params.grammar:
        return _compiled_grammar(chat, params.grammar, stop_ids).copy()
    return _ChoiceMatcher(_compiled_choices(params.choices, stop_ids, chat.vocab_size), stop_ids)


class _Node:
    """A node of a trie of tokens."""

    def __init__(self) -> None:
        self.children: dict[int, _Node] = {}

    def child(self, token: int) -> _Node:
        return self.children.setdefault(token, _Node())

    @cached_property
    def allowed(self) -> TokenSet:
        return TokenSet.of(self.children)


class _ChoiceMatcher(Matcher):
    def __init__(self, root: _Node, stop_ids: frozenset[int]) -> None:
        super().__init__(stop_ids)
        self._node = root

    def _compute_allowed(self) -> TokenSet:
        return self._node.allowed

    def _consume(self, token: int) -> None:
        self._node = self._node.children[token]


@lru_cache(REMEMBERED_CONSTRAINTS)
def _compiled_choices(choices: tuple[tuple[int, ...], ...], stop_ids: frozenset[int], vocab: int) -> _Node:
    root = _Node()
    for choice in choices:
        node = root
        for token in choice:
            if token in stop_ids or not 0 <= token < vocab:
                raise BadGrammar(f"A choice holds the id {token}, which is a stop token or outside the vocabulary.")
            node = node.child(token)
        for token in stop_ids:
            node.child(token)
    return root


class _GrammarMatcher(Matcher):
    """Where a grammar leaves one way to go on, llguidance allows only the tokenizer's own spelling of it."""

    def __init__(self, parser: LLMatcher, stop_ids: frozenset[int], vocab: int) -> None:
        super().__init__(stop_ids)
        self._parser = parser
        self._in_vocabulary = np.packbits(np.ones(vocab, bool), bitorder="little")

    def copy(self) -> Self:
        twin = super().copy()
        twin._parser = self._parser.deep_copy()
        return twin

    def _compute_allowed(self) -> TokenSet:
        bits = np.frombuffer(self._parser.compute_bitmask(), np.uint8)
        if self._parser.is_error():
            cause = _PLACE_IN_GRAMMAR.sub("", self._parser.get_error()).strip()
            raise BadGrammar(f"The constraint cannot be enforced: {cause:.300}")
        bits = bits[: len(self._in_vocabulary)] & self._in_vocabulary
        if not bits.any():
            raise BadGrammar("The constraint cannot be enforced: none of the model's tokens fits it.")
        return TokenSet.of_bits(bits.tobytes())

    def _consume(self, token: int) -> None:
        self._parser.consume_token(token)  # A failure shows in the next mask.


@lru_cache(REMEMBERED_CONSTRAINTS)
def _compiled_grammar(chat: Chat, grammar: str, stop_ids: frozenset[int]) -> _GrammarMatcher:
    parser = LLMatcher(_grammar_tokenizer(chat, stop_ids), grammar, log_level=0)
    matcher = _GrammarMatcher(parser, stop_ids, chat.vocab_size)
    matcher.allowed()
    return matcher


def grammar_accepts(chat: Chat, grammar: str, stop_ids: frozenset[int], text: str) -> bool:
    """Whether the text is a whole answer of the grammar, however it is split into tokens."""
    parser = _compiled_grammar(chat, grammar, stop_ids).copy()._parser
    return parser.consume_tokens(_grammar_tokenizer(chat, stop_ids).tokenize_str(text)) and parser.is_accepting()


def _grammar_tokenizer(chat: Chat, stop_ids: frozenset[int]) -> LLTokenizer:
    """The model's tokenizer as llguidance needs it."""
    if not chat.tokenizer.is_fast:
        raise BadGrammar("A schema or a pattern needs a fast tokenizer, which is one with a tokenizer.json.")
    with _BUILDING_TOKENIZER:
        return _built_tokenizer(chat, stop_ids)


@lru_cache(maxsize=4)
def _built_tokenizer(chat: Chat, stop_ids: frozenset[int]) -> LLTokenizer:
    from llguidance.hf import from_tokenizer  # It imports transformers, which takes seconds.

    tokenizer: Any = chat.tokenizer
    return from_tokenizer(tokenizer, max(chat.vocab_size, len(tokenizer)), sorted(stop_ids))
