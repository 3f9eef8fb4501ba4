"""Saves a run: every few steps, at its end, and when it fails."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from treadle.config.run import Config
from treadle.errors import Diverged, ProofFailed
from treadle.loop.callbacks.base import Callback, RunState
from treadle.monitor.metrics import Metrics
from treadle.protocols import Learner
from treadle.queue.store import RunStore
from treadle.run.best import best_of, merits
from treadle.run.folder import RunFolder
from treadle.runtime.threads import in_thread
from treadle.types import Trajectory

log = logging.getLogger(__name__)


@dataclass
class Checkpointer(Callback):
    config: Config
    folder: RunFolder
    learner: Learner
    store: RunStore
    state: RunState
    _unlogged: set[int] = field(default_factory=set)
    _skipping: bool = False
    _disproved: bool = False
    _writing: tuple[int, Future[None]] | None = None

    def on_start(self, step: int) -> None:
        if self.config.checkpoint.best:  # Any checkpoint whose metrics are lost may have been the best.
            logged = {line["step"] for line in self.folder.metrics.read() if "time/step" in line}
            self._unlogged = set(self.folder.checkpoint_steps()) - logged

    def after_step(self, step: int) -> None:
        if step % self.config.checkpoint.every == 0 or step == self.config.steps:
            self._save(background=self.config.cluster is not None)
        elif self._writing and self._writing[1].done():
            self._await_writing()

    def on_episodes(self, trajectories: Sequence[Trajectory]) -> None:
        if self._writing and self._writing[1].done():
            self._await_writing()

    def on_metrics(self, metrics: Metrics) -> None:
        if "time/eval" not in metrics:
            flat = not metrics["train/grad_norm"]
            self._skipping = bool(metrics.get("train/skipped_updates")) or (self._skipping and flat)
        elif self._best(int(metrics["step"])) == metrics["step"]:
            self._save()
            self._prune()

    def on_end(self, step: int) -> None:
        self._save()

    def on_failure(self, error: BaseException) -> None:
        self._disproved = isinstance(error, ProofFailed)
        try:
            self._save()
        except Exception as unsaved:  # The failure that brought us here is the one to raise.
            log.warning("Step %s could not be saved: %s", self.state.finished, unsaved)
        steps = self.folder.checkpoint_steps()
        if steps and not isinstance(error, Diverged):
            log.info("Step %d is saved. Run the same command to resume, without any --from-step.", steps[-1])

    def _save(self, *, background: bool = False) -> None:
        self._await_writing()
        step = self.state.finished
        if step and self.state.progress and step not in self.folder.checkpoint_steps():
            self.store.sync()  # A checkpoint must never be on disk before the record of what it consumed.
            with self.state.stalls.waiting_for(f"the checkpoint of step {step} to be written"):
                finish = self.folder.begin_checkpoint(self.learner, self.state.progress)
            written = self.state.background.submit(in_thread(finish))
            self._writing = step, written
        if not background:
            self._await_writing()

    def _await_writing(self) -> None:
        if self._writing is None:
            return
        step, written = self._writing
        self._writing = None
        with self.state.stalls.waiting_for(f"the checkpoint of step {step} to be written"):
            written.result()
        self._prune()
        keep = self.config.queue.keep_steps
        if keep is not None:
            self.store.purge(step - keep)
        for callback in self.state.callbacks:
            callback.on_checkpoint(step, self.folder.checkpoint(step))

    def _prune(self) -> None:
        if not (self._skipping or self._disproved):  # If these weights are bad, the older ones are the way back.
            self.folder.prune_checkpoints(self.config.checkpoint.keep, [self._best(), *self._unlogged])

    def _best(self, *unsaved: int) -> int | None:
        if not self.config.checkpoint.best:
            return None
        return best_of(merits(self.config, self.state.evaluations), [*self.folder.checkpoint_steps(), *unsaved])
