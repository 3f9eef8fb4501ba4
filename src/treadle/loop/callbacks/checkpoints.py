"""Saves a run: every few steps, at its end, and when it fails."""

import logging
from dataclasses import dataclass

from treadle.config.run import Config
from treadle.loop.callbacks.base import Callback, RunState
from treadle.monitor.metrics import Metrics
from treadle.queue.store import RunStore
from treadle.run.best import best_of, merits
from treadle.run.folder import RunFolder
from treadle.types import Learner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpointer(Callback):
    config: Config
    folder: RunFolder
    learner: Learner
    store: RunStore
    state: RunState

    def after_step(self, step: int) -> None:
        if step % self.config.checkpoint.every == 0 or step == self.config.steps:
            self._save()

    def on_metrics(self, metrics: Metrics) -> None:
        if self.config.checkpoint.best and "time/eval" in metrics:
            by_step = merits(self.config, self.folder.metrics.read())
            if best_of(by_step, [*self.folder.checkpoint_steps(), int(metrics["step"])]) == metrics["step"]:
                self._save()
                self.folder.prune_checkpoints(self.config)

    def on_end(self, step: int) -> None:
        self._save()

    def on_failure(self) -> None:
        try:
            self._save()
        except Exception as error:  # The failure that brought us here is the one to raise.
            log.warning("Step %s could not be saved: %s", self.state.finished, error)
        if steps := self.folder.checkpoint_steps():
            log.info("Step %d is saved. Run the same command to resume, without any --from-step.", steps[-1])

    def _save(self) -> None:
        step, keep = self.state.finished, self.config.queue.keep_steps
        if step and step not in self.folder.checkpoint_steps():
            self.store.sync()  # A checkpoint must never be on disk before the record of what it consumed.
            self.folder.save_checkpoint(step, self.learner)
            self.folder.prune_checkpoints(self.config)
            if keep is not None:
                self.store.purge(step - keep)
            for callback in self.state.callbacks:
                callback.on_checkpoint(step, self.folder.checkpoint(step))
