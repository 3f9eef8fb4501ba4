"""Which pages of the KV cache hold which tokens.

Pages form a tree for each policy, in which a path from the root spells a token sequence. A page that no sequence uses
stays in the tree until its space is needed, so that a later request with the same prefix finds it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

PAGE_TOKENS = 16
_WITHIN_PAGE = np.arange(PAGE_TOKENS)

CacheKey = tuple[str | None, str, bool]
"""An adapter, a scope within which its prefixes are shared, and whether LongRoPE takes the sequence as long."""


@dataclass(eq=False)
class Page:
    """One block of the KV cache, and a node of the prefix tree. `users` is its reference count."""

    index: int
    parent: Page | None = None
    root: Page | None = None
    tokens: tuple[int, ...] = ()
    """The tokens whose keys and values have been written. It only grows, so a match stays valid."""
    children: list[tuple[tuple[int, ...], int, Page]] = field(default_factory=list)
    """Sorted by their tokens, so that those with the most in common with any tokens lie just where these would."""
    users: int = 0


@dataclass(frozen=True)
class Match:
    """The longest cached prefix of some tokens: whole pages to share, then the start of one more to copy."""

    pages: list[Page]
    partial: Page | None
    length: int
    snapshot: int | None = None
    """The slot of the recurrent state after it."""
    passed_over: int = 0
    """How many more tokens have keys and values, but no such state."""

    def slots(self) -> np.ndarray:
        """Where each matched token lies in the cache."""
        pages = self.pages if self.partial is None else [*self.pages, self.partial]
        return slots_of(pages)[: self.length]

    def shortened(self, length: int) -> Match:
        whole, rest = divmod(length, PAGE_TOKENS)
        return Match(self.pages[:whole], [*self.pages, self.partial][whole] if rest else None, length)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def slots_of(pages: list[Page]) -> np.ndarray:
    return (np.array([page.index * PAGE_TOKENS for page in pages])[:, None] + _WITHIN_PAGE).ravel()


class PagePool:
    """Allocates pages, finds cached prefixes, and evicts the page that has been idle longest."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Pages that were given back are used before new ones, so that the store grows no further than it must.
        self._unused: list[int] = []
        self.touched = 0
        self._idle: OrderedDict[Page, None] = OrderedDict()  # Oldest first, and children before their parents.
        self._roots: dict[CacheKey, Page] = {}

    @property
    def available(self) -> int:
        return self.size - self.touched + len(self._unused) + len(self._idle)

    def root(self, key: CacheKey) -> Page:
        if key not in self._roots:
            root = self._roots[key] = Page(-1, users=1)
            root.root = root
        return self._roots[key]

    def match(self, key: CacheKey, tokens: Sequence[int]) -> Match:
        # Sequences that wrote the same tokens at the same time have a page each, so several paths may fit.
        frontier, length = [self.root(key)], 0
        while True:
            wanted = tuple(tokens[length : length + PAGE_TOKENS])
            candidates = [page for parent in frontier for page in _nearest(parent, wanted)]
            whole = [page for page in candidates if page.tokens == wanted] if len(wanted) == PAGE_TOKENS else []
            if not whole:
                break
            frontier = whole
            length += PAGE_TOKENS
        partial, shared = None, 0
        for page in candidates:
            common = _common_prefix(page.tokens, wanted)
            if common > shared:
                partial, shared = page, common
                if shared == len(wanted):
                    break
        return Match(_path_to(partial.parent if partial else frontier[0]), partial, length + shared)

    def share(self, pages: list[Page]) -> None:
        for page in pages:
            page.users += 1
            self._idle.pop(page, None)

    def allocate(self, parent: Page) -> Page:
        if not self._unused and self.touched < self.size:
            self._unused.append(self.touched)
            self.touched += 1
        elif not self._unused:
            self._discard(next(iter(self._idle)))
        return Page(self._unused.pop(), parent, parent.root, users=1)

    def write(self, page: Page, tokens: Sequence[int]) -> None:
        assert page.parent is not None
        _unlist(page)
        page.tokens += tuple(tokens)
        insort(page.parent.children, (page.tokens, page.index, page))

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            if page.users == 0:
                if page.tokens and page.root is not None and page.root.users:
                    self._idle[page] = None
                else:
                    self._discard(page)

    def forget(self, adapter: str | None) -> None:
        """Makes an adapter's pages unfindable. Sequences that hold some keep them until they end."""
        for key in [key for key in self._roots if key[0] == adapter]:
            root = self._roots.pop(key)
            root.users = 0
            for page in [page for page in self._idle if page.root is root]:
                self._discard(page)

    def _discard(self, page: Page) -> None:
        self._idle.pop(page, None)
        _unlist(page)
        self._unused.append(page.index)


def _unlist(page: Page) -> None:
    if page.tokens and page.parent is not None:
        del page.parent.children[bisect_left(page.parent.children, (page.tokens, page.index))]


def _nearest(parent: Page, tokens: tuple[int, ...]) -> list[Page]:
    """The children that hold a whole page of just these tokens, and the two next to them."""
    start = bisect_left(parent.children, (tokens,))
    stop = bisect_left(parent.children, (tokens, math.inf), start) if len(tokens) == PAGE_TOKENS else start
    return [page for _, _, page in parent.children[max(start - 1, 0) : stop + 1]]


def _common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _path_to(page: Page | None) -> list[Page]:
    path = []
    while page is not None and page.parent is not None:
        path.append(page)
        page = page.parent
    return path[::-1]
