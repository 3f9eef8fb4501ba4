"""The cache as the scheduler sees it: `match` a prefix, `fork` from it, and `commit` what was computed."""

from dataclasses import replace

import numpy as np

from treadle.engine.cache.pages import PAGE_TOKENS, Match, PagePool, pages_for
from treadle.engine.cache.snapshots import Prefix, SlotPool
from treadle.engine.cache.states import BLANK
from treadle.engine.cache.store import KvStore
from treadle.engine.sequence import Sequence
from treadle.model.families.architecture import Architecture

WORTH_A_SNAPSHOT = 32
"""Tokens that two prompts must share for their fork to get one. It costs a slot, and a step."""


class PrefixCache:
    """The block manager: it gives sequences their pages and recurrent states, and shares their prefixes."""

    def __init__(self, store: KvStore, arch: Architecture) -> None:
        self.store = store
        self.pool = PagePool(store.pages)
        self.slots = SlotPool(0)
        self.short_until = arch.short_until
        self._whole_images = any(kind.sees_whole_images for kind in arch.kinds)
        self.resize(store.pages)

    @property
    def can_branch(self) -> bool:
        return self.pool.available > 0 and (not self.store.states or self.slots.available > 0)

    def most_sequences(self, limit: int) -> int:
        """How many sequences can run at once, since each needs a slot for its recurrent state."""
        return min(limit, self.slots.size) if self.store.states else limit

    def is_long(self, sequence: Sequence) -> bool:
        return self.short_until is not None and len(sequence.tokens) > self.short_until

    def match(self, sequence: Sequence) -> Match:
        """The longest start of the sequence that need not be computed."""
        sequence.long = self.is_long(sequence)
        match = self._match_pages(sequence)
        if image := self._image_around(sequence, match.length):
            match = match.shortened(image.start)
        if not (self.store.states and match.length):
            return match
        history = self._history(sequence, match.slots())
        length, snapshot = self.slots.longest(self.pool.root(sequence.cache_key), history)
        return replace(match.shortened(length), snapshot=snapshot, passed_over=match.length - length)

    def stops(self, sequence: Sequence, match: Match) -> list[int]:
        """Where others will want its recurrent state: where its prompt forks from a cached one, and at its end."""
        if not self.store.states or sequence.begun:
            return []
        wanted = {len(sequence.request.prompt) - 1}
        if match.passed_over >= WORTH_A_SNAPSHOT:
            wanted.add(match.length + match.passed_over)
        return sorted(stop for stop in wanted if stop > match.length)

    def chunk(self, sequence: Sequence, start: int, budget: int) -> int:
        """How many tokens to compute next. An image whose tokens see each other goes whole, even over the budget."""
        end = min(len(sequence.tokens), start + max(budget, 1), *sequence.stops[:1])
        image = self._image_around(sequence, end)
        return (image.stop if image else end) - start

    def fork(self, sequence: Sequence, match: Match, count: int) -> None:
        """Gives a sequence what matched, and room for `count` more tokens."""
        self.pool.share(match.pages)
        sequence.hold(list(match.pages))
        self.grow(sequence, match.length + count)
        if match.partial is not None:
            # Growing may have evicted the source, but nothing writes to a page before this copy.
            target = sequence.pages[len(match.pages)]
            tokens = match.length - sequence.computed
            self.store.copy_slots(match.partial.index * PAGE_TOKENS, target.index * PAGE_TOKENS, tokens)
            self.commit(sequence, tokens)
        if self.store.states:
            sequence.state = self.slots.allocate()
            sequence.state_is_ahead = False
            self.store.states.copy(BLANK if match.snapshot is None else match.snapshot, sequence.state)
        if self.store.routes is not None:
            sequence.routes += list(self.store.routes[sequence.slots[len(sequence.routes) : match.length]])
        if not sequence.begun:
            sequence.cached_tokens = min(match.length, len(sequence.request.prompt))

    def branch(self, source: Sequence, target: Sequence) -> bool:
        """Gives `target` what `source` has computed, even under old weights, and room for a token. False if full."""
        whole, rest = divmod(source.computed, PAGE_TOKENS)
        if not self.can_branch:
            return False
        self.pool.share(source.pages[:whole])
        target.hold(source.pages[:whole])
        parent = source.pages[whole - 1] if whole else source.pages[0].parent
        assert parent is not None
        target.pages.append(self.pool.allocate(parent))
        if rest:
            self.store.copy_slots(source.pages[whole].index * PAGE_TOKENS, target.pages[-1].index * PAGE_TOKENS, rest)
            self.commit(target, rest)
        if self.store.states and source.state is not None:
            target.state = self.slots.allocate()
            self.store.states.copy(source.state, target.state)
        return True

    def grow(self, sequence: Sequence, tokens: int) -> None:
        pages = sequence.pages
        for _ in range(pages_for(tokens) - len(pages)):
            pages.append(self.pool.allocate(pages[-1] if pages else self.pool.root(sequence.cache_key)))

    def commit(self, sequence: Sequence, count: int) -> None:
        """Records that `count` more tokens are in the cache, where other sequences can now find them."""
        end = sequence.computed + count
        while sequence.computed < end:
            page = sequence.computed // PAGE_TOKENS
            stop = min(end, (page + 1) * PAGE_TOKENS)
            self.pool.write(sequence.pages[page], sequence.keys(sequence.computed, stop))
            sequence.computed = stop
        if sequence.stops[:1] == [end]:
            del sequence.stops[0]
            if self.store.states and self.slots.available and sequence.state is not None:
                snapshot = self.slots.allocate()
                self.store.states.copy(sequence.state, snapshot)
                self.slots.keep(self._prefix(sequence), snapshot)

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's pages. Its recurrent state stays as a snapshot, for its next turn or its own return."""
        if sequence.state is not None and sequence.computed and not sequence.state_is_ahead:
            self.slots.keep(self._prefix(sequence), sequence.state)
        elif sequence.state is not None:
            self.slots.free(sequence.state)
        self.pool.release(sequence.pages)
        sequence.hold([])
        sequence.state = None
        sequence.stops = []

    def forget(self, adapter: str | None) -> None:
        self.pool.forget(adapter)
        self.slots.drop_unfindable()

    def resize(self, pages: int) -> None:
        self.pool.size = self.store.usable = pages
        self.slots.size = self.store.states.slots if self.store.states else 0

    def clear(self) -> None:
        """Frees the memory. No sequence may hold a page."""
        self.pool, self.slots = PagePool(self.pool.size), SlotPool(self.slots.size)
        self.store.release()

    def _match_pages(self, sequence: Sequence) -> Match:
        tokens = sequence.reusable_tokens()
        while True:
            match = self.pool.match(sequence.cache_key, tokens)
            known = min(match.length, len(sequence.routes))
            if self.store.routes is None or not known:
                return match
            # The same tokens through other experts are another prefix.
            cached = self.store.routes[match.slots()[:known]]
            differing = np.flatnonzero((cached != np.array(sequence.routes[:known])).any((1, 2)))
            if not len(differing):
                return match
            tokens = tokens[: differing[0]]

    def _image_around(self, sequence: Sequence, cut: int) -> range | None:
        places = sequence.request.image_positions if self._whole_images else ()
        return next((range(at[0], int(at[-1]) + 1) for at in places if at[0] < cut <= at[-1]), None)

    def _prefix(self, sequence: Sequence) -> Prefix:
        root = sequence.pages[0].root
        assert root is not None
        return Prefix.of(root, self._history(sequence, sequence.slots[: sequence.computed]))

    def _history(self, sequence: Sequence, slots: np.ndarray) -> np.ndarray:
        keys = np.array(sequence.keys(0, len(slots)), np.int64)[:, None].view(np.uint8)
        if self.store.routes is None:
            return keys
        return np.hstack([keys, self.store.routes[slots].reshape(len(slots), -1).view(np.uint8)])
