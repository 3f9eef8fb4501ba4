"""`rollout.adaptive`: which prompts are sampled, and how many episodes each begins with."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from treadle.monitor.metrics import Metrics
from treadle.rollout.schedule import Schedule
from treadle.types import derive_seed

PRIOR = 0.25
"""Passes, and as many failures, that every prompt is taken to have had. Most prompts are always or never solved."""
DECAY = 0.5
"""What is left of a prompt's earlier rewards at each visit. As the counts stay small, no prompt is given up."""
PROMISING = 0.5


class Allocator:
    """All that it knows comes from the queue's record of rewards, so it has no state to save."""

    def __init__(self, schedule: Schedule, group_size: int) -> None:
        self._schedule, self.group_size = schedule, group_size
        self.first = math.ceil(group_size / 3)
        self._seen: dict[int, dict[float, float]] = {}
        self._skipped = 0

    def note(self, outcomes: Iterable[tuple[int, Sequence[float]]]) -> None:
        """Takes the rewards of finished groups, by ticket."""
        for ticket, rewards in outcomes:
            index = self._schedule.index(ticket)
            earlier = {reward: count * DECAY for reward, count in self._seen.get(index, {}).items()}
            self._seen[index] = dict((Counter(earlier) + Counter(rewards)).most_common(self.group_size))

    def size(self, ticket: int, *, again: bool) -> int:
        """The episodes to begin with. 0 passes the prompt over, which one that is drawn `again` never is."""
        counts = self._seen.get(self._schedule.index(ticket))
        if not counts:
            return self.first
        promise = _promise(counts.values())
        if not again and derive_seed(self._schedule.seed(ticket), "visit") % 2**32 >= promise * 2**32:
            self._skipped += 1
            return 0
        return self.group_size if promise >= PROMISING else self.first

    def metrics(self, sizes: Sequence[int]) -> Metrics:
        """Of a step whose groups had these sizes."""
        skipped, self._skipped = self._skipped, 0
        return {"adaptive/skipped": skipped, "adaptive/stopped": sum(n < self.group_size for n in sizes) / len(sizes)}


def _promise(counts: Iterable[float]) -> float:
    """Four times the share of rewards that differ from the commonest: 1 for pass rates from 25% to 75%."""
    *others, commonest = sorted(counts)
    return min(1, 4 * (sum(others) + PRIOR) / (sum(others) + commonest + 2 * PRIOR))
