"""How far a run has come through its prompts. Each checkpoint keeps it, to check the queue or start a new one."""

from contextlib import closing
from pathlib import Path

import msgspec

from treadle.queue.database import DamagedQueue, Database
from treadle.queue.sqlite import PENDING, count_episodes

REBUILT = "rebuilt_at"


class Progress(msgspec.Struct, frozen=True):
    step: int
    groups: list[str] = []
    """Those that the step consumed."""
    last_group_index: int | None = msgspec.field(default=None, name="last_ticket")
    owed: list[int] = []
    """Group indices up to the last that have not been used."""
    ledger: dict[str, int] = {}


def progress_after(db: Database, step: int, ledger: dict[str, int], first_group: int) -> Progress:
    """The progress just after a step, during which no group below `first_group` was in play."""
    names = db.query("SELECT name FROM groups WHERE number >= ? AND step = ? ORDER BY name", first_group, step)
    last = db.query("SELECT MAX(ticket) FROM groups WHERE ticket IS NOT NULL")[0][0]
    owed = db.query(f"SELECT ticket FROM groups WHERE redo UNION ALL SELECT ticket FROM groups WHERE {PENDING}")
    indices = sorted({group_index for (group_index,) in owed if group_index is not None})
    return Progress(step, [name for (name,) in names], last, indices, ledger)


def queue_fault(path: Path, step: int, progress: Progress | None, trained: int | None) -> str | None:
    """Why this file cannot say what the steps up to `step` consumed. `trained` is their count of episodes, if known."""
    if not path.exists():
        return "is missing" if step else None
    try:
        if Path(f"{path}-journal").exists():  # Only a writer can undo a write that was cut off.
            Database(path).close()
        with closing(Database(path, read_only=True)) as db:
            if not db.created:
                return "is empty" if step else None
            if db.query("PRAGMA integrity_check(groups)") != [("ok",)]:
                return "is damaged"
            rebuilt = max((at for (at,) in db.query("SELECT value FROM notes WHERE name = ?", REBUILT)), default=0)
            names = [name for (name,) in db.query("SELECT name FROM groups WHERE step = ? ORDER BY name", step)]
            counted = count_episodes(db, "COALESCE(step, 0) <= ?", step)["trained"]
    except DamagedQueue:
        return "is damaged"
    if step <= rebuilt:
        return None if step == rebuilt else f"only goes back to step {rebuilt}"
    agrees = names and (progress is None or names == progress.groups) and trained in (None, counted)
    return None if agrees else f"does not hold what step {step} trained on"


def rebuild(path: Path, progress: Progress) -> None:
    """Fills a new queue with groups that have no trajectories, and stand for the lost ones."""
    counts = {key.removeprefix("dropped/"): n for key, n in progress.ledger.items() if key.startswith("dropped/")}
    counts["rolled_back"] = counts.get("rolled_back", 0) + progress.ledger.get("pending", 0)
    trained = progress.ledger.get("trained", 0)
    rows = [
        ("lost/trained", trained, "consumed", 0, None, None, False),
        *((f"lost/{why}", n, "dropped", None, why, None, False) for why, n in counts.items() if n),
        *(
            (f"lost/{group_index}", 0, "dropped", None, "rolled_back", group_index, group_index in progress.owed)
            for group_index in sorted({*progress.owed, progress.last_group_index} - {None}, key=str)
        ),
    ]
    with closing(Database(path)) as db, db.transaction() as connection:
        connection.executemany(
            """INSERT INTO groups (name, size, arrived, state, step, reason, ticket, redo, purged)
            VALUES (?1, ?2, ?2, ?3, ?4, ?5, ?6, ?7, 1)""",
            rows,
        )
        connection.execute("INSERT INTO notes VALUES (?, ?)", (REBUILT, progress.step))
