"""N-gram speculative decoding: guesses next tokens from the prompt, its group's other answers, and the last visit's.

A guess is kept only if it is the token that its position's draw gives, so guessing changes no sample.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from treadle.engine.sequence import Sequence

CONTEXT = 3
"""A guess is what followed the last tokens the last time that they came together."""
FEW_SEQUENCES, MOST_ROWS, LONGEST = 8, 24, 8
"""A step of a few rows waits for the weights, so some more rows cost little. In a larger one they cost their share."""
PROVEN = 3
"""How many guesses in a row must have been right, at no cost, before any is computed."""
REMEMBERED_TOKENS = 2**20


@dataclass(eq=False)
class _Index:
    """For each n-gram, the text in which it last came and the position after it."""

    places: dict[tuple[int, ...], tuple[list[int], int]] = field(default_factory=dict)

    def add(self, tokens: list[int], start: int, stop: int) -> None:
        for at in range(max(start, CONTEXT), stop):
            self.places[tuple(tokens[at - CONTEXT : at])] = tokens, at


@dataclass(eq=False)
class _Guesser:
    """One running sequence's search for drafts."""

    prompt: Hashable
    index: _Index
    read: int
    source: tuple[list[int], int] | None = None
    """The text that it is following, and where the next token would be."""
    streak: int = 0


class Drafter:
    """Proposes draft tokens, and remembers finished answers to take them from."""

    def __init__(self) -> None:
        self._answers: OrderedDict[Hashable, list[list[int]]] = OrderedDict()
        self._tokens = 0
        self._guessers: WeakKeyDictionary[Sequence, _Guesser] = WeakKeyDictionary()

    def remember(self, sequence: Sequence) -> None:
        key = _prompt_key(sequence)
        answer = sequence.tokens[max(len(sequence.request.prompt) - CONTEXT, 0) :]
        self._guessers.pop(sequence, None)
        for guesser in (each for each in self._guessers.values() if each.prompt == key):
            guesser.index.add(answer, 0, len(answer))
        answers = self._answers.setdefault(key, [])
        answers.append(answer)
        self._answers.move_to_end(key)
        self._tokens += len(answer)
        if len(answers) > 2 * FEW_SEQUENCES:
            self._tokens -= len(answers.pop(0))
        while self._tokens > REMEMBERED_TOKENS:
            _, oldest = self._answers.popitem(last=False)
            self._tokens -= sum(map(len, oldest))

    def drafts(self, sequences: list[Sequence]) -> list[list[int]]:
        """A draft for each sequence. It is empty where guesses have not been proving right."""
        if len(sequences) > FEW_SEQUENCES:
            return [[] for _ in sequences]
        return [self._draft(sequence, min(MOST_ROWS // len(sequences) - 1, LONGEST)) for sequence in sequences]

    def _draft(self, sequence: Sequence, most: int) -> list[int]:
        tokens = sequence.tokens
        guesser = self._guessers.get(sequence) or self._start(sequence)
        for at in range(guesser.read, len(tokens)):
            text, place = guesser.source or ([], 0)
            right = place < len(text) and text[place] == tokens[at]
            guesser.index.add(tokens, at, at + 1)
            if right:
                guesser.source = text, place + 1
                guesser.streak += 1
            else:
                guesser.source = guesser.index.places.get(tuple(tokens[at + 1 - CONTEXT : at + 1]))
                guesser.streak = 0
        guesser.read = len(tokens)
        if guesser.source is None or guesser.streak < PROVEN:
            return []
        text, place = guesser.source
        room = sequence.request.max_length - len(tokens) - 1
        return text[place : place + min(most, guesser.streak, room)]

    def _start(self, sequence: Sequence) -> _Guesser:
        """A new guesser. It reads the last few tokens as if it had been guessing them, so it can start at once."""
        index = _Index()
        start = max(len(sequence.request.prompt) - 1, len(sequence.tokens) - 4 * LONGEST)
        for answer in self._answers.get(_prompt_key(sequence), ()):
            index.add(answer, 0, len(answer))
        index.add(sequence.tokens, 0, start)
        guesser = self._guessers[sequence] = _Guesser(_prompt_key(sequence), index, start)
        return guesser


def _prompt_key(sequence: Sequence) -> Hashable:
    """The prompt within its scope. A right guess is quick, so one tenant's text must not serve another."""
    return sequence.request.scope, hash(tuple(sequence.request.prompt))
