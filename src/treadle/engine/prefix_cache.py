"""The cache as the scheduler sees it: `match` a prefix, `fork` from it, and `commit` what was computed."""

import numpy as np

from treadle.engine.cache.pages import PAGE_TOKENS, Match, PagePool, pages_for, slots_of
from treadle.engine.cache.store import KvStore
from treadle.engine.sequence import Sequence


class PrefixCache:
    def __init__(self, store: KvStore) -> None:
        self.store, self.pool = store, PagePool(store.pages)

    def match(self, sequence: Sequence) -> Match:
        """The longest start of the sequence that need not be computed."""
        tokens = sequence.reusable_tokens()
        while True:
            match = self.pool.match(sequence.request.cache_key, tokens)
            known = min(match.length, len(sequence.routes))
            if self.store.routes is None or not known:
                return match
            # The same tokens through other experts are another prefix.
            cached = self.store.routes[slots_of([*match.pages, *filter(None, [match.partial])])[:known]]
            differing = np.flatnonzero((cached != np.array(sequence.routes[:known])).any((1, 2)))
            if not len(differing):
                return match
            tokens = tokens[: differing[0]]

    def fork(self, sequence: Sequence, match: Match, count: int) -> None:
        """Gives a sequence what matched, and room for `count` more tokens."""
        self.pool.share(match.pages)
        sequence.hold(list(match.pages))
        self.grow(sequence, match.length + count)
        if match.partial is not None:
            # Growing may have evicted the source, but nothing writes to a page before this copy.
            target, tokens = sequence.pages[len(match.pages)], match.length - sequence.computed
            self.store.copy_slots(match.partial.index * PAGE_TOKENS, target.index * PAGE_TOKENS, tokens)
            self.commit(sequence, tokens)
        if self.store.routes is not None:
            sequence.routes += list(self.store.routes[sequence.slots[len(sequence.routes) : match.length]])
        if not sequence.logprobs:
            sequence.cached_tokens = match.length

    def grow(self, sequence: Sequence, tokens: int) -> None:
        pages = sequence.pages
        for _ in range(pages_for(tokens) - len(pages)):
            pages.append(self.pool.allocate(pages[-1] if pages else self.pool.root(sequence.request.cache_key)))

    def commit(self, sequence: Sequence, count: int) -> None:
        """Records that `count` more tokens are in the cache, where other sequences can now find them."""
        end = sequence.computed + count
        while sequence.computed < end:
            page = sequence.computed // PAGE_TOKENS
            stop = min(end, (page + 1) * PAGE_TOKENS)
            self.pool.write(sequence.pages[page], sequence.tokens[sequence.computed : stop])
            sequence.computed = stop

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.hold([])

    def resize(self, pages: int) -> None:
        self.pool.size = self.store.usable = pages

    def clear(self) -> None:
        """Frees the memory. No sequence may hold a page."""
        self.pool = PagePool(self.pool.size)
        self.store.release()
