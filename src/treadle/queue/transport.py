"""What passes between a trainer and its producers, whatever carries it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec

from treadle.types import Trajectory


class Order(msgspec.Struct, frozen=True):
    """Episodes that a producer is asked for."""

    group: str
    group_index: int = msgspec.field(name="ticket")
    """Which draw of a prompt this is. It decides the task and the seed."""
    episodes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class TrainerStatus:
    """What the trainer publishes for its producers: its weights and orders. The queue stores it as `bulletin`."""

    restart: int
    version: int
    weights: str | None = None
    """A folder with that version: a PEFT adapter, or else `model.safetensors`."""
    orders: tuple[Order, ...] = ()
    digest: str = ""
    """A hash of the rows and settings that decide episodes. A producer with other ones must not fill orders."""
    finished: bool = False


class Transport(Protocol):
    """Producers call `open_group`, `put` and `bulletin`; the trainer calls `receive` and `post`."""

    def open_group(self, group: str, size: int) -> bool: ...

    def put(self, trajectories: Sequence[Trajectory]) -> int: ...

    def bulletin(self) -> TrainerStatus | None: ...

    def receive(self) -> None:
        """Moves what has been put into the run folder's queue."""

    def post(self, status: TrainerStatus) -> None: ...

    def close(self) -> None: ...
