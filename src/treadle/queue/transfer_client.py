"""Rows in and out of a TransferQueue, every call within a deadline. Any thread may call.

It uses the client beneath the `kv_*` functions. Those allow one queue to a process, wait for ever on a dead one, and
change torch's thread count under the trainer.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict
from transfer_queue import BatchMeta
from transfer_queue.client import AsyncTransferQueueClient
from transfer_queue.utils.enum_utils import Role
from transfer_queue.utils.zmq_utils import ZMQServerInfo

from treadle.errors import TreadleError
from treadle.queue.artifact import FIELDS, Artifact
from treadle.queue.transfer_service import Endpoints
from treadle.runtime.threads import LoopThread

ANSWER_SECONDS = 30

T = TypeVar("T")
Fields = dict[str, np.ndarray]


class TransferClient:
    def __init__(self, endpoints: Endpoints) -> None:
        self._address, self._loop = endpoints["address"], LoopThread("transfer-queue")
        controller = ZMQServerInfo(Role.CONTROLLER, **endpoints["controller"])
        storage = {unit["id"]: ZMQServerInfo(Role.STORAGE, **unit) for unit in endpoints["storage"]}
        self._client = AsyncTransferQueueClient(f"treadle-{os.getpid()}", controller, zmq_io_threads=1)
        try:
            self._client.initialize_storage_manager("SimpleStorage", {"zmq_info": storage})
        except TimeoutError as error:
            self.close()
            raise TreadleError(f"The TransferQueue at {self._address} does not answer: {error}") from error

    def tags(self, partition: str | None = None) -> dict[str, dict[str, dict[str, Any]]]:
        """The rows' tags, by partition and key. A row that is still being put has an empty one."""
        return self._call(self._client.async_kv_list(partition))

    def set_tag(self, partition: str, key: str, tag: dict[str, Any]) -> None:
        rows = self._rows(partition, [key], create=True)
        rows.update_custom_meta([tag])
        self._call(self._client.async_set_custom_meta(rows))

    def put(self, records: Sequence[Artifact]) -> int:
        """Returns how many were new. A row that is there is left alone, since the trainer may be clearing it."""
        alike: dict[tuple, dict[str, Artifact]] = defaultdict(dict)
        for record in records:
            layout = ((name, array.dtype, array.shape[1:]) for name, array in record.fields.items())
            alike[record.partition, *layout].setdefault(record.key, record)
        return sum(self._put_alike(list(batch.values())) for batch in alike.values())

    def get(self, partition: str, keys: list[str]) -> dict[str, Fields]:
        """Each row with all the fields that it has so far, where `kv_batch_get` gives only those that all have."""
        rows = self._rows(partition, keys)
        if rows.size != len(keys):  # Some were cleared since they were listed, and there is no telling which.
            return {}
        holders = {name: self._rows_with(partition, name) for name in FIELDS}
        alike: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
        for key, index in zip(keys, rows.global_indexes, strict=True):
            alike[tuple(name for name in FIELDS if index in holders[name])][key] = index
        return {
            key: fields
            for names, indexes in alike.items()
            for key, fields in zip(indexes, self._read(partition, list(indexes.values()), names), strict=True)
        }

    def clear(self, partition: str, keys: list[str]) -> None:
        if not keys:
            return
        rows = self._rows(partition, keys)
        if rows.size:
            self._call(self._client.async_clear_samples(rows))

    def close(self) -> None:
        self._loop.close()
        self._client.close()

    def _rows(self, partition: str, keys: list[str], *, create: bool = False) -> BatchMeta:
        return self._call(self._client.async_kv_retrieve_meta(keys, partition, create))

    def _rows_with(self, partition: str, field: str) -> set[int]:
        # Not from the partition's schema, which loses track of rows once two of them differ in a dtype.
        indexes, written = self._call(self._client.async_get_production_status([field], partition))
        return set() if indexes is None else set(indexes[written[:, 0] == 1].tolist())

    def _put_alike(self, records: list[Artifact]) -> int:
        rows = self._rows(records[0].partition, [record.key for record in records], create=True)
        new = [position for position, tag in enumerate(rows.custom_meta) if not tag]
        if not new:
            return 0
        rows = rows.select_samples(new)
        records = [records[position] for position in new]
        columns = {
            name: torch.nested.as_nested_tensor([torch.tensor(r.fields[name]) for r in records], layout=torch.jagged)
            for name in records[0].fields
        }
        self._call(self._client.storage_manager.put_data(TensorDict(columns, batch_size=len(records)), rows))
        rows.update_custom_meta([record.tag for record in records])
        self._call(self._client.async_set_custom_meta(rows))
        return len(records)

    def _read(self, partition: str, indexes: list[int], names: tuple[str, ...]) -> list[Fields]:
        if not names:
            return [{} for _ in indexes]
        wanted = BatchMeta(indexes, [partition] * len(indexes), {name: {} for name in names})
        columns = dict(self._call(self._client.storage_manager.get_data(wanted)).items())
        if len(indexes) > 1 and not all(map(_is_uniform, columns.values())):
            # Rows of unlike kinds have been cast to one, which would hide a bad row or spoil the good ones.
            return [fields for index in indexes for fields in self._read(partition, [index], names)]
        rows = zip(*(map(_to_numpy, columns[name].unbind(0)) for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _call(self, request: Coroutine[Any, Any, T]) -> T:
        try:
            return self._loop.submit(asyncio.wait_for(request, ANSWER_SECONDS)).result()
        except TimeoutError as error:
            remedy = "If it has died, start it again and run the same command to resume."
            message = f"The TransferQueue at {self._address} gave no answer in {ANSWER_SECONDS:g} s. {remedy}"
            raise TreadleError(message) from error
        except RuntimeError as error:
            raise TreadleError(f"The TransferQueue at {self._address} failed: {error}") from error


def _is_uniform(column: object) -> bool:
    return isinstance(column, torch.Tensor) and (column.layout == torch.jagged or not column.is_nested)


def _to_numpy(value: object) -> np.ndarray:
    """What is not a tensor of ordinary numbers becomes an array of objects, which the reader refuses."""
    if not isinstance(value, torch.Tensor):
        return np.empty(0, object)
    try:
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    except TypeError:
        return np.empty(0, object)
