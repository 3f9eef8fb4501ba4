"""Which state slots are free, and which hold a snapshot: the recurrent state after some prefix.

Keys and values can be taken up to any token, but a recurrent state only where one was kept.
"""

import hashlib
from collections import Counter, OrderedDict
from typing import NamedTuple

import numpy as np

from treadle.engine.cache.pages import Page


class Prefix(NamedTuple):
    """The key of a snapshot: a hash of the tokens that led to it, under one policy."""

    root: Page
    length: int
    digest: bytes

    @classmethod
    def of(cls, root: Page, history: np.ndarray) -> "Prefix":
        """`history` has a row for each token, with all that decides the state after it."""
        return cls(root, len(history), hashlib.blake2b(history.tobytes()).digest())


class SlotPool:
    """Allocates state slots, and evicts the snapshot that has been unused longest."""

    def __init__(self, size: int) -> None:
        self.size, self._touched = size, 0
        self._unused: list[int] = []
        self._snapshots: OrderedDict[Prefix, int] = OrderedDict()  # The longest unused first.
        self._lengths: Counter[int] = Counter()

    @property
    def available(self) -> int:
        return self.size - self._touched + len(self._unused) + len(self._snapshots)

    def allocate(self) -> int:
        if not self._unused and self._touched < self.size:
            self._unused.append(self._touched)
            self._touched += 1
        elif not self._unused:
            self._discard(next(iter(self._snapshots)))
        return self._unused.pop()

    def free(self, slot: int) -> None:
        self._unused.append(slot)

    def keep(self, prefix: Prefix, slot: int) -> None:
        if prefix in self._snapshots or not prefix.root.users:
            self.free(slot)
        else:
            self._snapshots[prefix] = slot
            self._lengths[prefix.length] += 1

    def longest(self, root: Page, history: np.ndarray) -> tuple[int, int | None]:
        """The length of the longest prefix that has a snapshot, and its slot."""
        found = None
        digest = hashlib.blake2b()
        read = 0
        for length in sorted(length for length in self._lengths if length <= len(history)):
            digest.update(history[read:length].tobytes())
            read = length
            prefix = Prefix(root, length, digest.digest())
            if prefix in self._snapshots:
                found = prefix
        if found is None:
            return 0, None
        self._snapshots.move_to_end(found)
        return found.length, self._snapshots[found]

    def drop_unfindable(self) -> None:
        for prefix in [prefix for prefix in self._snapshots if not prefix.root.users]:
            self._discard(prefix)

    def _discard(self, prefix: Prefix) -> None:
        self.free(self._snapshots.pop(prefix))
        self._lengths -= Counter([prefix.length])
