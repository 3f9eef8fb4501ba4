"""The order in which a run visits its tasks."""

from collections.abc import Sequence

import numpy as np

from treadle.types import Task, derive_seed

PERIOD = 10_000
"""Groups after which a mix's order of sources repeats."""


class Schedule:
    """Maps a group index, the n-th draw of the run, to a task and a seed. It has no state to save.

    `sources` gives the count and weight of each run of `tasks`. They take turns, as evenly as their weights allow.
    """

    def __init__(
        self, tasks: Sequence[Task], seed: int, shuffle: bool, sources: Sequence[tuple[int, float]] = ()
    ) -> None:
        self._tasks = tasks
        self._seed = seed
        self._shuffle = shuffle
        sources = sources or [(len(tasks), 1.0)]
        self._counts = [count for count, _ in sources]
        weights = [weight for _, weight in sources]
        self._shares = [max(1, round(PERIOD * weight / sum(weights))) for weight in weights]
        # Each source's turns are spread evenly over the period.
        turns = (((at + 0.5) / share, source, at) for source, share in enumerate(self._shares) for at in range(share))
        self._turns = [(source, at) for _, source, at in sorted(turns)]
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def task(self, group_index: int) -> Task:
        return self._tasks[self.index(group_index)]

    def source(self, group_index: int) -> int:
        return self._turns[group_index % len(self._turns)][0]

    def index(self, group_index: int) -> int:
        period, turn = divmod(group_index, len(self._turns))
        source, earlier = self._turns[turn]
        epoch, place = divmod(period * self._shares[source] + earlier, self._counts[source])
        if self._shuffle:
            place = int(self._order(source, epoch)[place])
        return sum(self._counts[:source]) + place

    def _order(self, source: int, epoch: int) -> np.ndarray:
        if source not in self._orders or self._orders[source][0] != epoch:
            labels = ("epoch", epoch, source) if source else ("epoch", epoch)  # The first is shuffled as if alone.
            # RandomState's stream is frozen across numpy releases, so a run resumes in order after an upgrade.
            generator = np.random.RandomState(derive_seed(self._seed, *labels) % 2**32)
            self._orders[source] = epoch, generator.permutation(self._counts[source])
        return self._orders[source][1]

    def seed(self, group_index: int) -> int:
        return derive_seed(self._seed, "group", group_index)
