"""The order in which a run visits its tasks."""

from collections.abc import Sequence

import numpy as np

from treadle.types import Task, derive_seed


class Schedule:
    """Maps a ticket, the n-th draw of the run, to a task and a seed. It has no state to save."""

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool) -> None:
        self._tasks, self._seed, self._shuffle = tasks, seed, shuffle
        self._epoch, self._order = -1, np.arange(len(tasks))

    def task(self, ticket: int) -> Task:
        return self._tasks[self.index(ticket)]

    def index(self, ticket: int) -> int:
        epoch, place = divmod(ticket, len(self._tasks))
        if self._shuffle and epoch != self._epoch:
            # RandomState's stream is frozen across numpy releases, so a run resumes in order after an upgrade.
            generator = np.random.RandomState(derive_seed(self._seed, "epoch", epoch) % 2**32)
            self._epoch, self._order = epoch, generator.permutation(len(self._tasks))
        return int(self._order[place])

    def seed(self, ticket: int) -> int:
        return derive_seed(self._seed, "group", ticket)
