"""What passes between a trainer and its producers, whatever carries it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from treadle.types import Trajectory


@dataclass(frozen=True)
class Order:
    """Episodes that a producer is asked for."""

    group: str
    ticket: int
    """Which draw of a prompt this is. It decides the task and the seed."""
    episodes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Bulletin:
    """The trainer's latest word to its producers."""

    restart: int
    version: int
    weights: str | None = None
    """A folder with that version: a PEFT adapter, or else `model.safetensors`."""
    orders: tuple[Order, ...] = ()
    digest: str = ""
    """Of the rows and settings that turn a ticket into an episode. A producer with other ones must not fill orders."""
    finished: bool = False


class Transport(Protocol):
    """Producers call `open_group`, `put` and `bulletin`; the trainer calls `receive` and `post`."""

    def open_group(self, group: str, size: int) -> bool: ...

    def put(self, trajectories: Sequence[Trajectory]) -> int: ...

    def bulletin(self) -> Bulletin | None: ...

    def receive(self) -> None:
        """Moves what has been put into the run folder's queue."""

    def post(self, bulletin: Bulletin) -> None: ...

    def close(self) -> None: ...
