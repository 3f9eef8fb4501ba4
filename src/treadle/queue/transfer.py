"""The queue whose producers reach the trainer through TransferQueue. The run folder's queue stays the record."""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from treadle.errors import TreadleError, check_format
from treadle.queue import artifact
from treadle.queue.artifact import Artifact, BadRecord
from treadle.queue.sqlite import BY_KEY, SqliteQueue
from treadle.queue.store import RunStore
from treadle.queue.transfer_service import Endpoints, LocalService, find_service
from treadle.queue.transport import TrainerStatus
from treadle.types import Trajectory

STATUS_FORMAT = 1
STATUS_KEY = "latest"
BACKLOG_ROWS = 1024
RECEIVE_BATCH = 256
UNFINISHED_SECONDS = 60

logger = logging.getLogger(__name__)


class TransferQueue:
    """Attaches to the TransferQueue at `address`, or else starts a private one on this machine.

    The trainer's end is given the `record` that rows move into, and with it is a whole Queue. `group_size` and
    `temperature` are those of records that do not state their own.
    """

    def __init__(
        self,
        run_id: str,
        model: str,
        address: str | Endpoints | None = None,
        *,
        record: SqliteQueue | None = None,
        group_size: int | None = None,
        temperature: float = 1.0,
    ) -> None:
        if not run_id:
            raise TreadleError("A TransferQueue needs a run_id.")
        self.run_id, self._model, self._record = run_id, model, record
        self._group_size, self._temperature = group_size, temperature
        self._status_partition = f"bulletin-{artifact.escaped(run_id)}"
        self._opened: dict[str, int] = {}
        self._unfinished_since: dict[tuple[str, str], float] = {}
        self._receiving = threading.Lock()
        with contextlib.ExitStack() as stack:
            if address is None:
                endpoints = stack.enter_context(contextlib.closing(LocalService())).endpoints
                logger.info("Started a TransferQueue at %s for the run_id %r.", endpoints["address"], run_id)
            else:
                endpoints = find_service(address) if isinstance(address, str) else address
            from treadle.queue.transfer_client import TransferClient  # It imports Ray.

            self._client = stack.enter_context(contextlib.closing(TransferClient(endpoints)))
            self.address: str = endpoints["address"]
            self._resources = stack.pop_all()

    def open_group(self, group: str, size: int) -> bool:
        if self._record:
            return self._record.open_group(group, size)
        if group not in self._opened and sum(map(len, self._backlog().values())) >= BACKLOG_ROWS:
            return False
        known = self._opened.setdefault(group, size)
        if known != size:
            raise TreadleError(f"The group {group!r} was opened with {known} episodes, not {size}.")
        return True

    def put(self, trajectories: Sequence[Trajectory]) -> int:
        """Returns how many were new. To a producer, which cannot see the record, a received key is new again."""
        records = []
        for t in trajectories:
            size = self._size(t.group)
            if size is None and self._record:  # A producer may fill a group that the trainer opened.
                raise TreadleError(f"The group {t.group!r} was never opened.")
            if size is not None and not (0 <= t.episode < size and 0 <= t.part < t.parts):
                raise TreadleError(f"{t.key} has no place in a group of {size} episodes.")
            if not self._recorded(t):
                records.append(artifact.write_artifact(t, self.run_id, self._model, size))
        return self._client.put(records)

    def receive(self) -> None:
        record = self._trainer_record()
        if record.full():
            return
        with self._receiving:
            for partition, tags in self._backlog().items():
                keys = list(tags)
                for start in range(0, len(keys), RECEIVE_BATCH):
                    if record.full():
                        return
                    rows = self._client.get(partition, keys[start : start + RECEIVE_BATCH])
                    arrived = (Artifact(partition, key, tags[key], fields) for key, fields in rows.items())
                    if finished := [row for row in arrived if not self._may_be_unfinished(row)]:
                        self._admit(finished)  # First, so that a crash repeats rows and loses none.
                        self._client.clear(partition, [row.key for row in finished])

    def take(self, groups: int, step: int) -> list[list[Trajectory]]:
        self.receive()
        return self._trainer_record().take(groups, step)

    def ledger(self) -> dict[str, int]:
        return self._trainer_record().ledger()

    def post(self, status: TrainerStatus) -> None:
        version = artifact.policy_version(status.restart, status.version)
        tag = {"format": STATUS_FORMAT, "policy_version": version, **msgspec.to_builtins(status)}
        self._client.set_tag(self._status_partition, STATUS_KEY, tag)

    def bulletin(self) -> TrainerStatus | None:
        tags = self._client.tags(self._status_partition).get(self._status_partition, {})
        tag = tags.get(STATUS_KEY)
        if not tag:
            return None
        check_format(f"The bulletin at {self.address}", tag.get("format"), STATUS_FORMAT)
        return msgspec.convert(tag, TrainerStatus)

    def close(self) -> None:
        """Stops the TransferQueue only if it is private. The record stays open."""
        self._resources.close()

    def _trainer_record(self) -> SqliteQueue:
        if self._record is None:
            raise TreadleError("Only a TransferQueue that was given a `record` can receive and take trajectories.")
        return self._record

    def _size(self, group: str) -> int | None:
        if self._record is None:
            return self._opened.get(group)
        found = self._record.db.query("SELECT size FROM groups WHERE name = ?", group)
        return found[0][0] if found else None

    def _recorded(self, t: Trajectory) -> bool:
        sql = f"SELECT 1 FROM trajectories WHERE {BY_KEY}"
        return bool(self._record and self._record.db.query(sql, t.group, t.episode, t.part))

    def _backlog(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The tags of this run's rows, by partition and key."""
        key_prefix = f"{artifact.escaped(self.run_id)}:"
        partition_prefix = artifact.partition_prefix(self.run_id)

        def is_ours(key: str, tag: dict[str, Any]) -> bool:
            named = tag.get("run_id")
            return named == self.run_id if isinstance(named, str) else key.startswith(key_prefix)

        return {
            partition: {key: tag for key, tag in tags.items() if is_ours(key, tag)}
            for partition, tags in self._client.tags().items()
            if tags and partition.startswith(partition_prefix)
        }

    def _may_be_unfinished(self, row: Artifact) -> bool:
        """Whether to wait for a row, which may be put in several calls. One that stays unfinished is found bad."""
        now = time.monotonic()
        since = self._unfinished_since.pop((row.partition, row.key), now)
        whole = row.tag and all(name in row.fields for name in artifact.REQUIRED_FIELDS)
        if whole or now - since >= UNFINISHED_SECONDS:
            return False
        self._unfinished_since[row.partition, row.key] = since
        return True

    def _admit(self, rows: list[Artifact]) -> None:
        record = self._trainer_record()
        restart_at = RunStore(record).restart_at
        sizes: dict[str, int] = {}
        by_size: dict[int, list[Trajectory]] = defaultdict(list)
        for row in rows:
            slot = None
            key = ascii(row.key)[1:-1]
            try:
                slot = self._place(row.tag, sizes)
                trajectory = artifact.read_artifact(row, self._model, self._temperature, restart_at)
            except BadRecord as error:
                reason = f"The record {key} was set aside: {error}."
                logger.warning(reason)
                if slot is None:
                    record.set_aside(key, reason)
                    continue
                trajectory = Trajectory.failed(slot.group, slot.episode, "invalid", reason)
            by_size[sizes[slot.group]].append(trajectory)
        repeats = 0
        for size, members in by_size.items():
            admitted = record.admit(members, size)
            repeats += len(members) - admitted
        if repeats:
            logger.info("Ignored %d records whose group and sample_index had arrived before.", repeats)

    def _place(self, tag: dict[str, Any], sizes: dict[str, int]) -> artifact.Slot:
        """Finds a record's slot, and notes the size of its group in `sizes`."""
        slot = artifact.read_slot(tag)
        size = sizes.get(slot.group) or self._size(slot.group) or slot.size or self._group_size
        if size is None:
            raise BadRecord("it does not state the size of its group, and the queue was given no group_size")
        if slot.size not in (None, size):
            raise BadRecord(f"it takes its group for one of {slot.size} episodes, not {size}")
        if slot.episode >= size:
            raise BadRecord(f"its sample_index is {slot.episode}, in a group of {size}")
        sizes[slot.group] = size
        return slot
