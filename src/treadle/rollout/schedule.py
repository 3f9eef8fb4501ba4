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
        self._tasks, self._seed, self._shuffle = tasks, seed, shuffle
        self._counts, weights = zip(*(sources or [(len(tasks), 1.0)]), strict=True)
        self._shares = [max(1, round(PERIOD * weight / sum(weights))) for weight in weights]
        turns = (((at + 0.5) / share, source, at) for source, share in enumerate(self._shares) for at in range(share))
        self._turns = [turn[1:] for turn in sorted(turns)]
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def task(self, group_index: int) -> Task:
        return self._tasks[self.index(group_index)]

    def source(self, group_index: int) -> int:
        return self._turns[group_index % len(self._turns)][0]

    def index(self, group_index: int) -> int:
        period, turn = divmod(group_index, len(self._turns))
        source, earlier = self._turns[turn]
        epoch, place = divmod(period * self._shares[source] + earlier, self._counts[source])
        return sum(self._counts[:source]) + (int(self._order(source, epoch)[place]) if self._shuffle else place)

    def _order(self, source: int, epoch: int) -> np.ndarray:
        if self._orders.get(source, (-1,))[0] != epoch:
            # RandomState's stream is frozen across numpy releases, so a run resumes in order after an upgrade.
            generator = np.random.RandomState(derive_seed(self._seed, "epoch", epoch, *[source] * bool(source)) % 2**32)
            self._orders[source] = epoch, generator.permutation(self._counts[source])
        return self._orders[source][1]

    def seed(self, group_index: int) -> int:
        return derive_seed(self._seed, "group", group_index)
