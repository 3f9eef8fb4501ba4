"""What the rollout manager needs of whoever makes its episodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle.queue.transport import Order
from treadle.types import Weights


class Producer(ABC):
    """Makes the episodes that a trainer orders, and puts them in its queue."""

    immediate = False
    """Whether `fill` has filled the orders when it returns."""

    @abstractmethod
    def fill(self, orders: Sequence[Order]) -> None:
        """These are all the episodes that are wanted now. What was ordered before and is not among them can stop."""

    def wait(self, seconds: float) -> None:  # noqa: B027
        """Returns once an episode may have ended, or after `seconds`."""

    def publish(self, weights: Weights) -> None:  # noqa: B027 (most share the trainer's sampler)
        """The policy has changed."""

    def finish(self) -> None:
        """The run needs no more episodes."""
        self.fill(())

    def close(self) -> None:  # noqa: B027
        """Ends its threads."""
