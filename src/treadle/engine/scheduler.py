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
    """Continuous batching with chunked prefill: it admits, preempts and gives pages to sequences."""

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
        budget = self.prefill_tokens
        preemptions = self.preemptions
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
        if self.waiting and self.preemptions == preemptions:
            self._admit(work, budget)
        self.cache.store.finish_copies()
        return work

    def make_room(self, sequences: list[Sequence], steps: int) -> list[int]:
        """Gives decoding sequences pages for up to `steps` tokens, or for one if pages are short. Returns how many."""
        return self.room_after(sequences, [0] * len(sequences), steps) or [1] * len(sequences)

    def room_after(self, sequences: list[Sequence], ahead: list[int], steps: int) -> list[int] | None:
        """Gives pages for up to `steps` tokens beyond those that each is still drawing. None if pages are short."""
        counts, ends, needed = [], [], 0
        for sequence, drawing in zip(sequences, ahead, strict=True):
            left = self._longest_as_it_is(sequence) - len(sequence.tokens) - drawing if sequence.answers else 0
            counts.append(min(steps, left))
            ends.append(sequence.computed + drawing + counts[-1] if left else 0)
            needed += max(pages_for(ends[-1]) - len(sequence.pages), 0)
        if needed > self.cache.pool.available:
            return None
        for sequence, end in zip(sequences, ends, strict=True):
            self.cache.grow(sequence, end)
        return counts

    @property
    def free_rows(self) -> int:
        """The batch's free rows. A sequence holds one for each that it can become, so forks never overfill it."""
        return self.cache.most_sequences(self.max_sequences) - sum(sequence.width for sequence in self.running)

    def spread(self, sequences: list[Sequence]) -> list[Sequence]:
        """Gives each answer that could part a sequence of its own now. Returns those that are running."""
        rows = list(sequences)
        for sequence in sequences:
            for answer in sequence.answers[1 : sequence.width]:
                branch = sequence.branch([answer])
                if self.add_branch(sequence, branch):
                    rows.append(branch)
        self.cache.store.finish_copies()
        return rows

    def add_branch(self, source: Sequence, branch: Sequence) -> bool:
        """Runs a sequence that has just parted from `source`. False if it must wait for room."""
        if self.cache.branch(source, branch):
            self.running.append(branch)
            return True
        self.preemptions += 1
        self.waiting.appendleft(branch)
        return False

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
        for sequence in [sequence for sequence in self.running if not sequence.drop_abandoned()]:
            self.remove(sequence)

    def _admit(self, work: Work, budget: int) -> None:
        """Starts waiting sequences while there is room. One whose prefix another is computing waits for that."""
        being_read = {self._start(sequence, sequence.computed + WORTH_WAITING) for sequence, count in work if count > 1}
        promised = {(stop, self._start(each, stop)) for each in self.running for stop in each.stops}
        deferred: list[Sequence] = []
        demand: Demand | None = None
        owed = sum(max(pages_for(len(each.tokens)) - len(each.pages), 0) for each in self.running)  # For prompts.
        free_rows = self.free_rows
        while self.waiting and budget > 0 and free_rows > 0:
            sequence = self.waiting.popleft()
            if not sequence.drop_abandoned():
                continue
            match = self.cache.match(sequence)
            upcoming = self._start(sequence, match.length + match.passed_over + WORTH_WAITING)
            remaining = len(sequence.tokens) - match.length
            stops = {stop for stop, _ in promised if match.length < stop < len(sequence.tokens)}
            awaits_state = any((stop, self._start(sequence, stop)) in promised for stop in stops)
            if awaits_state or (remaining > 1 and upcoming in being_read):
                deferred.append(sequence)
                free_rows -= sequence.width
                continue
            needed = pages_for(len(sequence.tokens)) - sum(page.users > 0 for page in match.pages)
            if demand is None:
                running = [growth for each in self.running for growth in _growths(each, _own_pages(each))]
                demand = self.forecast.demand(running)
            growths = _growths(sequence, pages_for(len(sequence.tokens)) - len(match.pages))[:free_rows]
            fitting = self._fitting(growths, demand, self.cache.pool.available - needed - owed)
            if not fitting:
                deferred.append(sequence)
                break
            free_rows -= fitting
            if fitting < sequence.width:
                deferred.append(sequence.branch(sequence.answers[fitting:]))
                free_rows = 0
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

    def _fitting(self, growths: list[Growth], demand: Demand, pages: int) -> int:
        """How many of a sequence's answers can start, with these free pages. One always can in an idle engine."""
        for count, growth in enumerate(growths):
            later = demand.add(growth)
            others = len(self.running) + count
            # The forecast may count on pages that others free. A spare one for each keeps the next steps safe too.
            if others and max(later, others) > pages:
                return count
        return len(growths)

    @staticmethod
    def _start(sequence: Sequence, length: int) -> Hashable:
        return sequence.cache_key, hash(tuple(sequence.keys(0, length)))


def _growths(sequence: Sequence, pages: int) -> list[Growth]:
    """A Growth for each sequence that this one can become. A branch starts with a copy of the last page."""
    held = max(len(sequence.pages), pages_for(len(sequence.tokens)))
    drawn = len(sequence.logprobs)
    left = max(sequence.request.max_length - held * PAGE_TOKENS, 0)
    branches = [Growth(drawn, left + PAGE_TOKENS, 0)] * (sequence.width - 1)
    return [Growth(drawn, left, pages), *branches]


def _own_pages(sequence: Sequence) -> int:
    """How many pages the sequence alone holds. Those that it shares all come first."""
    return len(sequence.pages) - bisect_left(sequence.pages, True, key=lambda page: page.users == 1)
