"""Which prompts a run has handed out. Kept beside the trajectories, so that none is lost or trained twice.

The n-th draw of a prompt is ticket n. A ticket has one live group at a time; when that group is discarded, the ticket
is ordered again before any new one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.queue.sqlite import PENDING, SqliteQueue, arrived_episodes

_DROP = "UPDATE groups SET state = 'dropped', step = NULL, reason = ?, redo = ? AND ticket IS NOT NULL WHERE "


@dataclass(frozen=True)
class Order:
    """Episodes that a producer is asked for."""

    group: str
    ticket: int
    episodes: tuple[int, ...]


class OrderBook:
    def __init__(self, queue: SqliteQueue) -> None:
        self._queue, self._db = queue, queue.db

    def top_up(self, pending: int, size: int, version: int) -> None:
        """Opens groups until `pending` of them wait to be consumed."""
        with self._db.transaction() as db:
            for _ in range(pending - db.execute(f"SELECT COUNT(*) FROM groups WHERE {PENDING}").fetchone()[0]):
                (ticket,) = db.execute(
                    """SELECT COALESCE((SELECT MIN(ticket) FROM groups WHERE redo),
                    (SELECT MAX(ticket) + 1 FROM groups WHERE ticket IS NOT NULL), 0)"""
                ).fetchone()
                attempt = db.execute("UPDATE groups SET redo = 0 WHERE ticket = ?", (ticket,)).rowcount
                name = f"{ticket}.{attempt}" if attempt else str(ticket)
                self._queue.open_group(name, size)
                db.execute("UPDATE groups SET ticket = ?, floor = ? WHERE name = ?", (ticket, version, name))

    def unfilled(self) -> list[Order]:
        with self._db.transaction(write=False) as db:
            groups = "SELECT number, name, ticket, size FROM groups WHERE state = 'open' AND ticket IS NOT NULL"
            return [
                Order(name, ticket, tuple(sorted(set(range(size)) - arrived_episodes(db, number))))
                for number, name, ticket, size in db.execute(f"{groups} ORDER BY number").fetchall()
            ]

    def drop(self, groups: Sequence[str], reason: str, *, redo: bool) -> None:
        with self._db.transaction() as db:
            db.executemany(_DROP + "name = ?", ((reason, redo, name) for name in groups))

    def roll_back(self, step: int) -> int:
        """Returns the queue to how the checkpoint of `step` knows it, and gives the number of this restart.

        Rollouts from that step's weights or older ones wait to be consumed again. Those from newer weights are dropped.
        """
        with self._db.transaction() as db:
            db.execute(
                """UPDATE trajectories SET advantage = NULL, left_out = NULL
                WHERE grp IN (SELECT number FROM groups WHERE step > ?)""",
                (step,),
            )
            db.execute(_DROP + "state != 'dropped' AND newest > ?", ("rolled_back", True, step))
            db.execute("UPDATE groups SET state = 'ready', step = NULL WHERE state = 'consumed' AND step > ?", (step,))
            (restart,) = db.execute("SELECT COUNT(*) FROM restarts").fetchone()
            db.execute("INSERT INTO restarts VALUES (?, ?)", (restart, step))
            return restart
