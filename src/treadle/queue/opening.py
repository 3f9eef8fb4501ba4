"""Connects to the queue that a config names."""

from pathlib import Path

from treadle.errors import TreadleError
from treadle.queue.config import QueueConfig
from treadle.queue.sqlite import SqliteQueue
from treadle.queue.transport import Transport


def trainer_transport(
    config: QueueConfig, record: SqliteQueue, model: str, group_size: int, temperature: float
) -> Transport:
    if config.backend == "sqlite":
        return record
    from treadle.queue.transfer import TransferQueue

    run_id = config.run_id or record.db.path.parent.resolve().name
    return TransferQueue(run_id, model, config.address, record=record, group_size=group_size, temperature=temperature)


def producer_transport(config: QueueConfig, path: Path, model: str) -> Transport:
    """`path` is the run folder's queue. With TransferQueue it need not exist on this machine."""
    if config.backend == "sqlite":
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return SqliteQueue(path)
    if config.address is None:
        raise TreadleError("A producer needs queue.address. `treadle queue` starts a TransferQueue and prints it.")
    from treadle.queue.transfer import TransferQueue

    return TransferQueue(config.run_id or path.parent.resolve().name, model, config.address)
