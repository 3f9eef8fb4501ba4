"""The trainer's side of producers in other processes: it publishes weights and orders for them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.config.run import Config
from treadle.inputs.loading import Inputs
from treadle.model.files.weights import write_tensors
from treadle.model.peft_files import write_peft
from treadle.producers.base import Producer
from treadle.producers.digest import orders_digest
from treadle.producers.weight_follower import WHOLE_MODEL
from treadle.queue.transport import Order, TrainerStatus, Transport
from treadle.runtime.files import UNFINISHED, new_folder, remove_folder
from treadle.types import Weights

if TYPE_CHECKING:
    from treadle.producers.on_cluster import EnvironmentWorkers

POLL_SECONDS = 0.02


class RemoteProducers(Producer):
    """Stands for every producer in another process, and reaches them through the trainer's status."""

    def __init__(
        self, config: Config, inputs: Inputs, transport: Transport, restart: int, workers: "EnvironmentWorkers | None"
    ) -> None:
        """A cluster's `workers` need no weights, since they sample on the trainer's own replicas."""
        self._transport, self._model, self._workers = transport, config.model, workers
        self._folder = Path(config.out).expanduser().resolve() / "published"
        self._status = TrainerStatus(restart=restart, version=0, digest=orders_digest(inputs))

    def publish(self, weights: Weights) -> None:
        if self._workers:
            self._post(replace(self._status, version=weights.version))
            return
        folder = self._folder / f"{self._status.restart}.{weights.version}"
        previous = self._status.weights
        if folder.exists():
            remove_folder(folder)
        with new_folder(folder) as draft:
            if weights.lora_alpha is None:
                write_tensors(weights.tensors, draft / WHOLE_MODEL)
            else:
                write_peft(weights, self._model, draft)
        self._post(replace(self._status, version=weights.version, weights=str(folder)))
        for old in list(self._folder.iterdir()):
            if str(old) not in (str(folder), previous) and old.suffix != UNFINISHED:
                remove_folder(old)

    def fill(self, orders: Sequence[Order]) -> None:
        self._post(replace(self._status, orders=tuple(orders)))

    def wait(self, seconds: float) -> None:
        if self._workers:
            self._workers.check()
        time.sleep(min(seconds, POLL_SECONDS))

    def finish(self) -> None:
        self._post(replace(self._status, orders=(), finished=True))

    def _post(self, status: TrainerStatus) -> None:
        if status != self._status:
            self._transport.post(status)
            self._status = status
