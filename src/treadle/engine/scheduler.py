"""Decides which tokens each engine step computes.

A sequence starts only if the cache is forecast to have room for it for a good while. If pages run out all the same, the
youngest sequences give way.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Hashable

import numpy as np

from treadle.engine.cache.pages import PAGE_TOKENS, Match, PagePool, pages_for, slots_of
from treadle.engine.cache.store import KvStore
from treadle.engine.forecast import Demand, Forecast, Growth
from treadle.engine.sequence import Sequence

Work = list[tuple[Sequence, int]]
"""Sequences, each with the number of its tokens to compute."""

WORTH_WAITING = 8  # Tokens in common that make a sequence wait a step for another's keys and values.


class Scheduler:
    def __init__(self, pool: PagePool, store: KvStore, max_sequences: int, prefill_tokens: int) -> None:
        self.pool, self._store, self.max_sequences, self.prefill_tokens = pool, store, max_sequences, prefill_tokens
        self.forecast = Forecast()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def schedule(self) -> Work:
        self._drop_abandoned()
        work: Work = []
        budget, preemptions = self.prefill_tokens, self.preemptions
        while len(work) < len(self.running):
            sequence = self.running[len(work)]
            count = max(1, min(len(sequence.tokens) - sequence.computed, budget))
            if pages_for(sequence.computed + count) - len(sequence.pages) > self.pool.available:
                self.preemptions += 1
                self.restart(self.running[-1])
                continue
            self._grow(sequence, sequence.computed + count)
            work.append((sequence, count))
            budget -= count - 1
        if self.preemptions == preemptions:
            self._admit(work, budget)
        self._store.finish_copies()
        return work

    def make_room(self, sequences: list[Sequence], steps: int) -> list[int]:
        """Gives decoding sequences pages for up to `steps` tokens, or for one if pages are short. Returns how many."""
        counts = [min(steps, sequence.request.max_length - len(sequence.tokens)) for sequence in sequences]
        ends = [sequence.computed + count for sequence, count in zip(sequences, counts, strict=True)]
        if (
            sum(max(pages_for(end) - len(s.pages), 0) for s, end in zip(sequences, ends, strict=True))
            > self.pool.available
        ):
            return [1] * len(sequences)
        for sequence, end in zip(sequences, ends, strict=True):
            self._grow(sequence, end)
        return counts

    def mark_computed(self, sequence: Sequence, count: int) -> None:
        """Records that `count` more tokens are in the cache, where other sequences can now find them."""
        end = sequence.computed + count
        while sequence.computed < end:
            page = sequence.computed // PAGE_TOKENS
            stop = min(end, (page + 1) * PAGE_TOKENS)
            self.pool.write(sequence.pages[page], sequence.tokens[sequence.computed : stop])
            sequence.computed = stop

    def remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.hold([])

    def restart(self, sequence: Sequence) -> None:
        """Takes a sequence's pages away. It keeps its tokens, and is first in line to compute them again."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _drop_abandoned(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.request.future.done()]:
            self.remove(sequence)

    def _admit(self, work: Work, budget: int) -> None:
        being_read = {self._next_tokens(sequence, sequence.computed) for sequence, count in work if count > 1}
        deferred: list[Sequence] = []
        demand: Demand | None = None
        owed = sum(max(pages_for(len(each.tokens)) - len(each.pages), 0) for each in self.running)  # For prompts.
        while self.waiting and budget > 0 and len(self.running) + len(deferred) < self.max_sequences:
            sequence = self.waiting.popleft()
            if sequence.request.future.done():
                continue
            match = self._match(sequence)
            upcoming = self._next_tokens(sequence, match.length)
            remaining = len(sequence.tokens) - match.length
            if remaining > 1 and upcoming in being_read:
                deferred.append(sequence)
                continue
            needed = pages_for(len(sequence.tokens)) - sum(page.users > 0 for page in match.pages)
            demand = demand or self.forecast.demand([_growth(each, _own_pages(each)) for each in self.running])
            # The forecast may count on pages that others free. A spare one for each keeps the next steps safe too.
            later = demand.add(_growth(sequence, pages_for(len(sequence.tokens)) - len(match.pages)))
            if self.running and needed + owed + max(later, len(self.running)) > self.pool.available:
                deferred.append(sequence)
                break
            count = min(remaining, budget)
            self._start(sequence, match, count)
            work.append((sequence, count))
            being_read.add(upcoming)
            owed += pages_for(len(sequence.tokens)) - len(sequence.pages)
            budget -= count - 1
        self.waiting.extendleft(reversed(deferred))

    def _match(self, sequence: Sequence) -> Match:
        tokens = sequence.reusable_tokens()
        while True:
            match = self.pool.match(sequence.request.cache_key, tokens)
            known = min(match.length, len(sequence.routes))
            if self._store.routes is None or not known:
                return match
            # The same tokens through other experts are another prefix.
            cached = self._store.routes[slots_of([*match.pages, *filter(None, [match.partial])])[:known]]
            differing = np.flatnonzero((cached != np.array(sequence.routes[:known])).any((1, 2)))
            if not len(differing):
                return match
            tokens = tokens[: differing[0]]

    def _start(self, sequence: Sequence, match: Match, count: int) -> None:
        self.pool.share(match.pages)
        sequence.hold(list(match.pages))
        self._grow(sequence, match.length + count)
        if match.partial is not None:
            # Growing may have evicted the source, but nothing writes to a page before this copy.
            target, tokens = sequence.pages[len(match.pages)], match.length - sequence.computed
            self._store.copy_slots(match.partial.index * PAGE_TOKENS, target.index * PAGE_TOKENS, tokens)
            self.mark_computed(sequence, tokens)
        if self._store.routes is not None:
            sequence.routes += list(self._store.routes[sequence.slots[len(sequence.routes) : match.length]])
        if not sequence.logprobs:
            sequence.cached_tokens = match.length
        self.running.append(sequence)

    def _grow(self, sequence: Sequence, tokens: int) -> None:
        pages = sequence.pages
        for _ in range(pages_for(tokens) - len(pages)):
            pages.append(self.pool.allocate(pages[-1] if pages else self.pool.root(sequence.request.cache_key)))

    @staticmethod
    def _next_tokens(sequence: Sequence, start: int) -> Hashable:
        return sequence.request.cache_key, hash(tuple(sequence.tokens[: start + WORTH_WAITING]))


def _growth(sequence: Sequence, pages: int) -> Growth:
    held = max(len(sequence.pages), pages_for(len(sequence.tokens)))
    return Growth(len(sequence.logprobs), max(sequence.request.max_length - held * PAGE_TOKENS, 0), pages)


def _own_pages(sequence: Sequence) -> int:
    """The pages that it shares all come first."""
    return len(sequence.pages) - bisect_left(sequence.pages, True, key=lambda page: page.users == 1)
