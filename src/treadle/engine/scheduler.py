"""Decides which tokens each engine step computes.

A sequence starts only if the cache is forecast to have room for it for a good while. If pages run out all the same, the
youngest sequences give way.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Hashable

from treadle.engine.cache.pages import PAGE_TOKENS, pages_for
from treadle.engine.forecast import Demand, Forecast, Growth
from treadle.engine.prefix_cache import PrefixCache
from treadle.engine.sequence import Sequence

Work = list[tuple[Sequence, int]]
"""Sequences, each with the number of its tokens to compute."""

WORTH_WAITING = 8  # Tokens in common that make a sequence wait a step for another's keys and values.


class Scheduler:
    def __init__(self, cache: PrefixCache, max_sequences: int, prefill_tokens: int) -> None:
        self.cache, self.max_sequences, self.prefill_tokens = cache, max_sequences, prefill_tokens
        self.forecast = Forecast()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def schedule(self) -> Work:
        self._drop_abandoned()
        for sequence in [each for each in self.running[::-1] if each.long != self.cache.is_long(each)]:
            self.restart(sequence)  # LongRoPE now turns all its keys another way.
        work: Work = []
        budget, preemptions = self.prefill_tokens, self.preemptions
        while len(work) < len(self.running):
            sequence = self.running[len(work)]
            count = self.cache.chunk(sequence, sequence.computed, budget)
            if pages_for(sequence.computed + count) - len(sequence.pages) > self.cache.pool.available:
                self.preemptions += 1
                self.restart(self.running[-1])
                continue
            self.cache.grow(sequence, sequence.computed + count)
            work.append((sequence, count))
            budget -= count - 1
        if self.preemptions == preemptions:
            self._admit(work, budget)
        self.cache.store.finish_copies()
        return work

    def make_room(self, sequences: list[Sequence], steps: int) -> list[int]:
        """Gives decoding sequences pages for up to `steps` tokens, or for one if pages are short. Returns how many."""
        counts = [min(steps, self._longest_as_it_is(sequence) - len(sequence.tokens)) for sequence in sequences]
        ends = [sequence.computed + count for sequence, count in zip(sequences, counts, strict=True)]
        if (
            sum(max(pages_for(end) - len(s.pages), 0) for s, end in zip(sequences, ends, strict=True))
            > self.cache.pool.available
        ):
            return [1] * len(sequences)
        for sequence, end in zip(sequences, ends, strict=True):
            self.cache.grow(sequence, end)
        return counts

    def remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)

    def restart(self, sequence: Sequence) -> None:
        """Takes a sequence's pages away. It keeps its tokens, and is first in line to compute them again."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _longest_as_it_is(self, sequence: Sequence) -> int:
        most, short = sequence.request.max_length, self.cache.short_until
        return most if short is None or sequence.long else min(most, short + 1)

    def _drop_abandoned(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.request.future.done()]:
            self.remove(sequence)

    def _admit(self, work: Work, budget: int) -> None:
        being_read = {self._start(sequence, sequence.computed + WORTH_WAITING) for sequence, count in work if count > 1}
        promised = {(stop, self._start(each, stop)) for each in self.running for stop in each.stops}
        deferred: list[Sequence] = []
        demand: Demand | None = None
        owed = sum(max(pages_for(len(each.tokens)) - len(each.pages), 0) for each in self.running)  # For prompts.
        while self.waiting and budget > 0 and len(self.running) + len(deferred) < self.max_sequences:
            if not self.cache.has_state_slot:
                break
            sequence = self.waiting.popleft()
            if sequence.request.future.done():
                continue
            match = self.cache.match(sequence)
            upcoming = self._start(sequence, match.length + match.passed_over + WORTH_WAITING)
            remaining = len(sequence.tokens) - match.length
            stops = {stop for stop, _ in promised if match.length < stop < len(sequence.tokens)}
            awaits_state = any((stop, self._start(sequence, stop)) in promised for stop in stops)
            if awaits_state or (remaining > 1 and upcoming in being_read):
                deferred.append(sequence)
                continue
            needed = pages_for(len(sequence.tokens)) - sum(page.users > 0 for page in match.pages)
            demand = demand or self.forecast.demand([_growth(each, _own_pages(each)) for each in self.running])
            # The forecast may count on pages that others free. A spare one for each keeps the next steps safe too.
            later = demand.add(_growth(sequence, pages_for(len(sequence.tokens)) - len(match.pages)))
            if self.running and needed + owed + max(later, len(self.running)) > self.cache.pool.available:
                deferred.append(sequence)
                break
            sequence.stops = self.cache.stops(sequence, match)
            promised |= {(stop, self._start(sequence, stop)) for stop in sequence.stops}
            count = self.cache.chunk(sequence, match.length, budget)
            self.cache.fork(sequence, match, count)
            self.running.append(sequence)
            work.append((sequence, count))
            being_read.add(upcoming)
            owed += pages_for(len(sequence.tokens)) - len(sequence.pages)
            budget -= count - 1
        self.waiting.extendleft(reversed(deferred))

    @staticmethod
    def _start(sequence: Sequence, length: int) -> Hashable:
        return sequence.cache_key, hash(tuple(sequence.keys(0, length)))


def _growth(sequence: Sequence, pages: int) -> Growth:
    held = max(len(sequence.pages), pages_for(len(sequence.tokens)))
    return Growth(len(sequence.logprobs), max(sequence.request.max_length - held * PAGE_TOKENS, 0), pages)


def _own_pages(sequence: Sequence) -> int:
    """The pages that it shares all come first."""
    return len(sequence.pages) - bisect_left(sequence.pages, True, key=lambda page: page.users == 1)
