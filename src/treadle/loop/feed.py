"""Supplies each step with its groups, and keeps the producer in work."""

from treadle.errors import TreadleError
from treadle.loop.config import Config
from treadle.loop.interrupts import POLL_SECONDS, Interrupts
from treadle.queue.orders import OrderBook
from treadle.queue.sqlite import SqliteQueue
from treadle.rollout.episode import Player
from treadle.rollout.producer import Producer
from treadle.rollout.schedule import Schedule
from treadle.types import Trajectory

UNGRADED_STEPS = 3


class Feed:
    def __init__(self, config: Config, queue: SqliteQueue, player: Player, schedule: Schedule, start: int) -> None:
        self._config, self._queue, self._book = config, queue, OrderBook(queue)
        self._restart = self._book.roll_back(start)
        self._producer = Producer(player, schedule, self._put)
        self._patience = 1  # A reward that has never worked gets no second chance.

    def gather(self, step: int, interrupts: Interrupts) -> list[Trajectory]:
        rollout = self._config.rollout
        self._book.top_up(rollout.prompts, rollout.group_size, step - 1)
        self._producer.fill(self._book.unfilled())
        groups: list[list[Trajectory]] = []
        while len(groups := groups + self._queue.take(rollout.prompts - len(groups), step)) < rollout.prompts:
            interrupts.check()
            self._producer.wait(POLL_SECONDS)
        # Sorted, so that the order of arrival cannot reach the order of a sum.
        trajectories = [
            trajectory for group in sorted(groups, key=lambda group: group[0].group) for trajectory in group
        ]
        self._check_graded(step, trajectories)
        return trajectories

    def close(self) -> None:
        self._producer.close()

    def _put(self, trajectories: list[Trajectory]) -> None:
        for trajectory in trajectories:
            trajectory.restart = self._restart
        self._queue.put(trajectories)

    def _check_graded(self, step: int, trajectories: list[Trajectory]) -> None:
        self._patience = self._patience - 1 if all(t.unusable for t in trajectories) else UNGRADED_STEPS
        if not self._patience:
            self._book.drop(sorted({t.group for t in trajectories}), "ungraded", redo=True)
            cause = next((t.error for t in trajectories if t.error), "the reward was None")
            raise TreadleError(f"No episode of step {step} could be graded. The first cause: {cause}")
