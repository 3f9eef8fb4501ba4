"""`rollout.adaptive` and `data.reweight`: which prompts are sampled, and how many episodes each begins with."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from treadle.config.run import Config
from treadle.monitor.metrics import Metrics
from treadle.rollout.schedule import Schedule
from treadle.types import derive_seed

PRIOR = 0.25
"""Passes, and as many failures, that every prompt is taken to have had. Most prompts are always or never solved."""
DECAY = 0.5
"""What is left of a prompt's earlier rewards at each visit. As the counts stay small, no prompt is given up."""
PROMISING = 0.5
RECENT_GROUPS, LEAST_SHARE = 32, 0.1
"""A source is judged by this many of its groups, and keeps at least this much of its weight."""


class Allocator:
    """Decides each group's size. All that it knows comes from the queue's rewards, so it has no state to save."""

    def __init__(self, schedule: Schedule, config: Config) -> None:
        self._schedule, self._group_size = schedule, config.group_size
        self._by_prompt = config.rollout.adaptive
        self._sources = list(config.mix) if config.data.reweight else []
        self._seen: dict[int, dict[float, float]] = {}
        """For each task, the decayed count of each reward that it has had."""
        self._recent: list[list[tuple[int, bool]]] = [[] for _ in config.sources]
        """Each source's latest group indices, and whether their rewards differed."""
        self._skipped = 0

    def note(self, outcomes: Iterable[tuple[int, Sequence[float]]]) -> None:
        """Takes the rewards of finished groups, by group index."""
        for group_index, rewards in outcomes:
            if len(rewards) < min(2, self._group_size):  # The others failed, which does not show that they were equal.
                continue
            recent = self._recent[self._schedule.source(group_index)]
            differed = len(set(rewards)) > 1
            bisect.insort(recent, (group_index, differed))
            del recent[:-RECENT_GROUPS]
            if self._by_prompt:
                index = self._schedule.index(group_index)
                earlier = {reward: count * DECAY for reward, count in self._seen.get(index, {}).items()}
                self._seen[index] = dict((Counter(earlier) + Counter(rewards)).most_common(self._group_size))

    def size(self, group_index: int, *, again: bool) -> int:
        """The episodes to begin with. 0 passes the prompt over, which one that is drawn `again` never is."""
        counts = self._seen.get(self._schedule.index(group_index))
        promise = _promise(counts.values()) if counts else 1.0
        share = self._shares()[self._schedule.source(group_index)] if self._sources else 1.0
        chance = promise * share
        if not again and derive_seed(self._schedule.seed(group_index), "visit") % 2**32 >= chance * 2**32:
            self._skipped += 1
            return 0
        whole = not self._by_prompt or (counts and promise >= PROMISING)
        return self._group_size if whole else math.ceil(self._group_size / 3)

    def metrics(self, sizes: Sequence[int]) -> Metrics:
        """The metrics of a step whose groups had these sizes."""
        skipped, self._skipped = self._skipped, 0
        stopped = {"adaptive/stopped": fmean(size < self._group_size for size in sizes)} if self._by_prompt else {}
        shares = {f"mix/{name}/reweight": share for name, share in zip(self._sources, self._shares(), strict=False)}
        return {"adaptive/skipped": skipped, **stopped, **shares}

    def _shares(self) -> list[float]:
        """How much of its weight each source keeps: how often its rewards differ, beside the best source's."""
        rates = [(sum(differed for _, differed in recent) + 1) / (len(recent) + 1) for recent in self._recent]
        return [max(LEAST_SHARE, rate / max(rates)) for rate in rates]


def _promise(counts: Iterable[float]) -> float:
    """Four times the share of rewards that differ from the commonest: 1 for pass rates from 25% to 75%."""
    *others, commonest = sorted(counts)
    return min(1, 4 * (sum(others) + PRIOR) / (sum(others) + commonest + 2 * PRIOR))
