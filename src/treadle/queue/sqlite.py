"""The embedded queue."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.queue.codec import decode, encode
from treadle.queue.database import Database
from treadle.types import Trajectory

PENDING = "state IN ('open', 'ready')"
READ_BATCH = 256


@dataclass(frozen=True)
class Record:
    """A stored trajectory, and what became of it."""

    trajectory: Trajectory
    step: int | None
    advantage: float | None
    dropped: str | None

    def to_json(self) -> dict[str, Any]:
        t = self.trajectory
        described = "row group episode part prompt completion status reason error reward rewards temperature restart"
        return {
            "step": self.step,
            **{name: getattr(t, name) for name in described.split()},
            "advantage": self.advantage,
            "dropped": self.dropped,
            "turns": [asdict(turn) for turn in t.turns],
            "tokens": t.tokens.tolist(),
            "mask": t.mask.astype(int).tolist(),
            "logprobs": t.logprobs.tolist(),
            "versions": t.versions.tolist(),
        }


class SqliteQueue:
    """A Queue in one file, which any number of threads and processes on one machine may share."""

    def __init__(self, path: str | Path) -> None:
        self.db = Database(Path(path))

    def open_group(self, group: str, size: int) -> None:
        with self.db.transaction() as db:
            db.execute(
                "INSERT OR IGNORE INTO groups (name, size, opened_at) VALUES (?, ?, ?)", (group, size, time.time())
            )

    def put(self, trajectories: Sequence[Trajectory]) -> int:
        by_group = defaultdict(list)
        for trajectory in trajectories:
            by_group[trajectory.group].append(trajectory)
        with self.db.transaction() as db:
            return sum(self._put_in_group(db, group, members) for group, members in by_group.items())

    def take(self, groups: int, step: int) -> list[list[Trajectory]]:
        with self.db.transaction() as db:
            ready = db.execute("SELECT number FROM groups WHERE state = 'ready' ORDER BY number LIMIT ?", (groups,))
            numbers = [number for (number,) in ready]
            db.executemany(
                "UPDATE groups SET state = 'consumed', step = ? WHERE number = ?", ((step, n) for n in numbers)
            )
            members = "SELECT data FROM trajectories JOIN payloads USING (id) WHERE grp = ? ORDER BY episode, part"
            return [[decode(data) for (data,) in db.execute(members, (number,))] for number in numbers]

    def settle(self, outcomes: Mapping[Trajectory, tuple[float, str | None]]) -> None:
        """Records each consumed trajectory's advantage, and why it was left out of training if it was."""
        with self.db.transaction() as db:
            db.executemany(
                """UPDATE trajectories SET advantage = ?, left_out = ?
                WHERE grp = (SELECT number FROM groups WHERE name = ?) AND episode = ? AND part = ?""",
                ((*outcome, t.group, t.episode, t.part) for t, outcome in outcomes.items()),
            )

    def ledger(self) -> dict[str, int]:
        with self.db.transaction(write=False) as db:
            started, consumed, pending = db.execute(
                f"""SELECT TOTAL(size), TOTAL(arrived) FILTER (WHERE state = 'consumed'),
                TOTAL(size) FILTER (WHERE {PENDING}) FROM groups"""
            ).fetchone()
            whole = db.execute("SELECT reason, SUM(size) FROM groups WHERE state = 'dropped' GROUP BY 1").fetchall()
            singly = db.execute(
                """SELECT left_out, COUNT(*) FROM trajectories JOIN groups ON grp = number
                WHERE left_out IS NOT NULL AND part = 0 AND state = 'consumed' GROUP BY 1"""
            ).fetchall()
        ledger = {
            "started": int(started),
            "trained": int(consumed) - sum(n for _, n in singly),
            "pending": int(pending),
        }
        for reason, count in whole + singly:
            ledger[f"dropped/{reason}"] = ledger.get(f"dropped/{reason}", 0) + count
        return ledger

    def records(self, step: int | None = None) -> Iterator[Record]:
        """Every stored trajectory, or those of one step, group by group."""
        last = (0, 0, 0)
        while rows := self.db.query(
            """SELECT grp, episode, part, data, step, advantage, COALESCE(reason, left_out)
            FROM trajectories JOIN groups ON grp = number JOIN payloads USING (id)
            WHERE (grp, episode, part) > (?, ?, ?) AND (? IS NULL OR step = ?) ORDER BY 1, 2, 3 LIMIT ?""",
            *(*last, step, step, READ_BATCH),
        ):
            yield from (Record(decode(data), *fate) for _, _, _, data, *fate in rows)
            last = rows[-1][:3]

    def close(self) -> None:
        self.db.close()

    def _put_in_group(self, db: sqlite3.Connection, group: str, members: list[Trajectory]) -> int:
        found = db.execute("SELECT number, size, oldest, newest FROM groups WHERE name = ?", (group,)).fetchone()
        if found is None:
            raise TreadleError(f"The group {group!r} was never opened.")
        number, size, *known = found
        versions, new = [version for version in known if version is not None], 0
        for member in members:
            if not (0 <= member.episode < size and 0 <= member.part < member.parts):
                raise TreadleError(f"{member.key} has no place in a group of {size} episodes.")
            inserted = db.execute(
                """INSERT OR IGNORE INTO trajectories (grp, episode, part, parts, status, reward)
                VALUES (?, ?, ?, ?, ?, ?)""",
                (number, member.episode, member.part, member.parts, member.status, member.reward),
            )
            if inserted.rowcount:
                db.execute("INSERT INTO payloads VALUES (?, ?)", (inserted.lastrowid, encode(member)))
                versions += member.version_range or ()
                new += 1
        if new:
            arrived = len(arrived_episodes(db, number))
            db.execute(
                """UPDATE groups SET arrived = ?, oldest = ?, newest = ?,
                state = IIF(state = 'open' AND size = ?, 'ready', state) WHERE number = ?""",
                (arrived, min(versions, default=None), max(versions, default=None), arrived, number),
            )
        return new


def arrived_episodes(db: sqlite3.Connection, number: int) -> set[int]:
    """The episodes of a group that have all their parts."""
    whole = "SELECT episode FROM trajectories WHERE grp = ? GROUP BY episode HAVING COUNT(*) = MAX(parts)"
    return {episode for (episode,) in db.execute(whole, (number,))}
