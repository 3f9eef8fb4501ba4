"""The embedded queue."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from treadle.errors import TreadleError
from treadle.queue.database import Database
from treadle.queue.payloads import payload_reader, write_payloads
from treadle.queue.transport import TrainerStatus
from treadle.types import UNSAMPLED, Trajectory

PENDING = "state IN ('open', 'ready')"
BY_KEY = "grp = (SELECT number FROM groups WHERE name = ?) AND episode = ? AND part = ?"
DROP = "UPDATE groups SET state = 'dropped', step = NULL, reason = ?, redo = ? AND ticket IS NOT NULL WHERE "


class SqliteQueue:
    """A Queue in one file, which any number of threads and processes on one machine may share.

    `capacity` is how many whole groups may wait. It is kept in the file, so it binds every producer.
    """

    def __init__(self, path: str | Path, capacity: int | None = None) -> None:
        self.db = Database(Path(path))
        if capacity is not None:
            self._write_note("capacity", capacity)

    def open_group(self, group: str, size: int) -> bool:
        with self.db.transaction() as db:
            if known := db.execute("SELECT size FROM groups WHERE name = ?", (group,)).fetchone():
                if known[0] != size:
                    raise TreadleError(f"The group {group!r} was opened with {known[0]} episodes, not {size}.")
            elif self.full():
                return False
            db.execute("INSERT OR IGNORE INTO groups (name, size) VALUES (?, ?)", (group, size))
            return True

    def full(self) -> bool:
        # Only whole groups count. If open ones did, a queue full of them could never be drained.
        ready = "SELECT COUNT(*) FROM groups WHERE state = 'ready'"
        return bool(self.db.query(f"SELECT 1 FROM notes WHERE name = 'capacity' AND value <= ({ready})"))

    def put(self, trajectories: Sequence[Trajectory]) -> int:
        by_group = defaultdict(list)
        for trajectory in trajectories:
            by_group[trajectory.group].append(trajectory)
        with self.db.transaction() as db:
            return sum(self._put_in_group(db, group, members) for group, members in by_group.items())

    def admit(self, trajectories: Sequence[Trajectory], size: int) -> int:
        """`put` for trajectories that came by another road: it opens any group that is new, however full the queue."""
        with self.db.transaction() as db:
            names = dict.fromkeys(trajectory.group for trajectory in trajectories)
            db.executemany("INSERT OR IGNORE INTO groups (name, size) VALUES (?, ?)", ((name, size) for name in names))
            return self.put(trajectories)

    def set_aside(self, key: str, error: str) -> None:
        """Counts a record that belongs to no group of this run, and keeps the reason."""
        with self.db.transaction() as db:
            name = f"set-aside/{key}"
            self.admit([Trajectory.failed(name, 0, "invalid", error)], 1)
            db.execute(DROP + "name = ?", ("invalid", False, name))

    def receive(self) -> None:
        """Does nothing, since producers put their trajectories in this very file."""

    def post(self, status: TrainerStatus) -> None:
        self._write_note("bulletin", msgspec.json.encode(status))

    def bulletin(self) -> TrainerStatus | None:
        found = self.db.query("SELECT value FROM notes WHERE name = 'bulletin'")
        return msgspec.json.decode(found[0][0], type=TrainerStatus) if found else None

    def take(self, groups: int, step: int) -> list[list[Trajectory]]:
        with self.db.transaction() as db:
            ready = db.execute(
                "SELECT number FROM groups WHERE state = 'ready' ORDER BY urgent DESC, number LIMIT ?", (groups,)
            )
            numbers = [number for (number,) in ready]
            db.executemany(
                "UPDATE groups SET state = 'consumed', step = ? WHERE number = ?", ((step, n) for n in numbers)
            )
            members = "SELECT data FROM trajectories JOIN payloads USING (id) WHERE grp = ? ORDER BY episode, part"
            decode = payload_reader(db)
            return [[decode(data) for (data,) in db.execute(members, (number,))] for number in numbers]

    def settle(self, outcomes: Mapping[Trajectory, tuple[float, str | None]]) -> None:
        """Records each consumed trajectory's advantage, and why it was left out of training if it was."""
        with self.db.transaction() as db:
            db.executemany(
                f"UPDATE trajectories SET advantage = ?, left_out = ? WHERE {BY_KEY}",
                ((*outcome, t.group, t.episode, t.part) for t, outcome in outcomes.items()),
            )

    def ledger(self) -> dict[str, int]:
        return count_episodes(self.db, "TRUE")

    def amend(self, trajectory: Trajectory) -> None:
        """Replaces a stored trajectory, once it has been graded or found invalid."""
        with self.db.transaction() as db:
            (number,) = db.execute(
                f"UPDATE trajectories SET status = ?, reward = ? WHERE {BY_KEY} RETURNING id",
                (trajectory.status, trajectory.reward, trajectory.group, trajectory.episode, trajectory.part),
            ).fetchall()[0]
            write_payloads(db, {number: trajectory})

    def close(self) -> None:
        self.db.close()

    def _write_note(self, name: str, value: object) -> None:
        self.db.query("INSERT OR REPLACE INTO notes VALUES (?, ?)", name, value)

    def _put_in_group(self, db: sqlite3.Connection, group: str, members: list[Trajectory]) -> int:
        found = db.execute(
            "SELECT number, size, arrived, oldest, newest FROM groups WHERE name = ?", (group,)
        ).fetchone()
        if found is None:
            raise TreadleError(f"The group {group!r} was never opened.")
        number, size, arrived, *known = found
        new: dict[int, Trajectory] = {}
        for member in members:
            if not (0 <= member.episode < size and 0 <= member.part < member.parts):
                raise TreadleError(f"{member.key} has no place in a group of {size} episodes.")
            if arrived == size or (member.parts > 1 and _disagrees(db, number, member)):
                continue  # It is late, and something already stands in its place.
            inserted = db.execute(
                """INSERT OR IGNORE INTO trajectories (grp, episode, part, parts, status, reward)
                VALUES (?, ?, ?, ?, ?, ?)""",
                (number, member.episode, member.part, member.parts, member.status, member.reward),
            )
            if inserted.rowcount:
                new[inserted.lastrowid or 0] = member
        ranges = _version_ranges(list(new.values()))
        if new:
            write_payloads(db, new)
            versions = [version for pair in (known, *ranges.values()) for version in pair if version is not None]
            arrived = len(arrived_episodes(db, number))
            db.execute(
                """UPDATE groups SET arrived = ?, oldest = ?, newest = ?, waiting_since = COALESCE(waiting_since, ?),
                state = IIF(state = 'open' AND size = ?, 'ready', state) WHERE number = ?""",
                (arrived, min(versions, default=None), max(versions, default=None), time.time(), arrived, number),
            )
        for restart, (_, newest) in ranges.items():  # A producer may outlive the trainer whose weights it has.
            abandoned = "EXISTS (SELECT 1 FROM restarts WHERE restarts.number > ? AND restarts.step < ?)"
            db.execute(
                f"{DROP} number = ? AND {PENDING} AND {abandoned}", ("rolled_back", True, number, restart, newest)
            )
        return len(new)


def count_episodes(database: Database, among: str, *parameters: int) -> dict[str, int]:
    """The ledger of the groups for which the SQL condition `among` holds."""
    # The plus signs and the cross join keep SQLite from walking the indexes of all groups there ever were.
    with database.transaction(write=False) as db:
        started, consumed, pending = db.execute(
            f"""SELECT TOTAL(size), TOTAL(arrived) FILTER (WHERE state = 'consumed'),
            TOTAL(size) FILTER (WHERE {PENDING}) FROM groups WHERE {among}""",
            parameters,
        ).fetchone()
        whole = db.execute(
            f"SELECT reason, SUM(size) FROM groups WHERE +state = 'dropped' AND {among} GROUP BY 1", parameters
        ).fetchall()
        singly = db.execute(
            f"""SELECT left_out, COUNT(*) FROM groups CROSS JOIN trajectories ON grp = number
            WHERE +left_out IS NOT NULL AND part = 0 AND +state = 'consumed' AND {among} GROUP BY 1""",
            parameters,
        ).fetchall()
    ledger = {"started": int(started), "trained": int(consumed) - sum(n for _, n in singly), "pending": int(pending)}
    for reason, count in whole + singly:
        ledger[f"dropped/{reason}"] = ledger.get(f"dropped/{reason}", 0) + count
    return ledger


def _version_ranges(trajectories: list[Trajectory]) -> dict[int, tuple[int, int]]:
    """The oldest and newest version under each restart. One pass over them all is quicker than one over each."""
    ranges = {}
    for restart in {t.restart for t in trajectories}:
        versions = np.concatenate([t.versions for t in trajectories if t.restart == restart])
        sampled = versions[versions != UNSAMPLED]
        if len(sampled):
            ranges[restart] = int(sampled.min()), int(sampled.max())
    return ranges


def _disagrees(db: sqlite3.Connection, number: int, member: Trajectory) -> bool:
    other = "SELECT 1 FROM trajectories WHERE grp = ? AND episode = ? AND parts != ?"
    return db.execute(other, (number, member.episode, member.parts)).fetchone() is not None


def arrived_episodes(db: sqlite3.Connection, number: int) -> set[int]:
    """The episodes of a group that have all their parts."""
    whole = "SELECT episode FROM trajectories WHERE grp = ? GROUP BY episode HAVING COUNT(*) = MAX(parts)"
    return {episode for (episode,) in db.execute(whole, (number,))}
