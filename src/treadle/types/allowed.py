"""The tokens that a constraint allowed at each position of an answer, in a form that is small enough to store."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec
import numpy as np

LARGEST_VOCABULARY = 2**22
REMEMBERED_SETS = 512


@dataclass(frozen=True)
class TokenSet:
    """A set of token ids that is not empty. Equal sets compare and hash as equal."""

    packed: bytes = field(repr=False)
    """One bit for each id up to the largest, lowest bit first, compressed with zlib."""

    @staticmethod
    def of(ids: Iterable[int]) -> TokenSet:
        own = np.fromiter(ids, np.int64)
        mask = np.zeros(own.max() + 1, bool)
        mask[own] = True
        return TokenSet.of_bits(np.packbits(mask, bitorder="little").tobytes())

    @staticmethod
    def of_bits(bits: bytes) -> TokenSet:
        return TokenSet(_compressed(bits.rstrip(b"\0")))

    def __len__(self) -> int:
        return _expanded(self.packed)[1]

    def __contains__(self, token: int) -> bool:
        bits = _expanded(self.packed)[0]
        return 0 <= token < 8 * len(bits) and bool(bits[token >> 3] >> (token & 7) & 1)

    @property
    def largest(self) -> int:
        bits = _expanded(self.packed)[0]
        return 8 * (len(bits) - 1) + bits[-1].bit_length() - 1

    def ids(self) -> np.ndarray:
        """The members, in rising order."""
        return np.flatnonzero(self.mask(self.largest + 1))

    def mask(self, vocab: int) -> np.ndarray:
        """For each token of the vocabulary, whether it is a member."""
        bits = np.frombuffer(_expanded(self.packed)[0], np.uint8)
        return np.unpackbits(bits, count=vocab, bitorder="little").view(bool)


@dataclass(frozen=True)
class Allowed:
    """The set that each constrained token of a sequence was drawn from. A set that recurs is stored once."""

    sets: tuple[TokenSet, ...]
    positions: tuple[int, ...]
    """Counted from the prompt's start, in rising order."""
    indices: tuple[int, ...]
    """For each position, which of `sets` it had. `FORCED` where there was no choice."""

    FORCED = -1

    @staticmethod
    def of(entries: Iterable[tuple[int, TokenSet | None]]) -> Allowed:
        """From positions and their sets, where None stands for a forced token."""
        numbers: dict[TokenSet, int] = {}
        positions, indices = [], []
        for position, tokens in entries:
            positions.append(position)
            indices.append(Allowed.FORCED if tokens is None else numbers.setdefault(tokens, len(numbers)))
        return Allowed(tuple(numbers), tuple(positions), tuple(indices))

    @staticmethod
    def joined(turns: Sequence[Allowed]) -> Allowed:
        return Allowed.of(entry for turn in turns for entry in turn.entries())

    def entries(self) -> list[tuple[int, TokenSet | None]]:
        pairs = zip(self.positions, self.indices, strict=True)
        return [(position, None if index == self.FORCED else self.sets[index]) for position, index in pairs]

    def forced(self) -> list[int]:
        """The positions at which one token alone was allowed."""
        return [position for position, tokens in self.entries() if tokens is None]

    def sets_for(self, positions: Iterable[int], tokens: Iterable[int]) -> list[TokenSet | None]:
        """What to score each token over: its set, itself if it was forced, and None if it had no constraint."""
        known = dict(self.entries())
        pairs = zip(positions, tokens, strict=True)
        return [(known[at] or TokenSet.of([token])) if at in known else None for at, token in pairs]

    def fault(self, tokens: Sequence[int] | np.ndarray, vocab: int) -> str | None:
        """Why these cannot be the sets that `tokens` were drawn from, if they cannot."""
        if len(self.positions) != len(self.indices) or not all(-1 <= index < len(self.sets) for index in self.indices):
            return "its allowed sets must have one index for each position"
        if not all(0 < position < len(tokens) for position in self.positions):
            return "its allowed sets are for positions that it lacks"
        try:
            if any(each.largest >= vocab for each in self.sets):
                return f"its allowed sets have token ids outside the vocabulary of {vocab}"
        except ValueError as error:
            return str(error)
        outside = [at for at, own in self.entries() if own is not None and int(tokens[at]) not in own]
        return f"its token at {outside[0]} is not among those allowed there" if outside else None

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def from_bytes(data: bytes) -> Allowed:
        return msgspec.msgpack.decode(data, type=Allowed)


@lru_cache(REMEMBERED_SETS)
def _compressed(bits: bytes) -> bytes:
    return zlib.compress(bits)


@lru_cache(REMEMBERED_SETS)
def _expanded(packed: bytes) -> tuple[bytes, int]:
    """A set's bits, and how many of them are on."""
    stream = zlib.decompressobj()
    try:
        bits = stream.decompress(packed, LARGEST_VOCABULARY // 8).rstrip(b"\0")
    except zlib.error as error:
        raise ValueError(f"a set of allowed tokens is damaged: {error}") from error
    if not (bits and stream.eof):
        raise ValueError("a set of allowed tokens is empty, cut short or larger than any vocabulary")
    return bits, int.from_bytes(bits).bit_count()
