"""The producer of supervised training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from treadle.data.demonstrations import Demonstrator
from treadle.producers.base import Producer
from treadle.queue.transport import Order
from treadle.rollout.schedule import Schedule
from treadle.types import Trajectory


@dataclass(frozen=True)
class RowProducer(Producer):
    """Fills each order at once, with the row's own replies."""

    immediate = True

    demonstrator: Demonstrator
    schedule: Schedule
    put: Callable[[list[Trajectory]], object]

    def fill(self, orders: Sequence[Order]) -> None:
        for order in orders:
            task = self.schedule.task(order.group_index)
            self.put([replace(t, source=task.source) for t in self.demonstrator.trajectories(task, order.group)])
