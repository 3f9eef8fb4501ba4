"""The training loop."""

import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from treadle.algorithms.algorithm import Algorithm
from treadle.config.run import Config
from treadle.errors import Diverged, GradientNotFinite, LearnerLost
from treadle.loop.audit import any_stale, audit_ledger, audit_step, probe_gap
from treadle.loop.callbacks.evaluation import Evaluator
from treadle.loop.stopwatch import Stopwatch
from treadle.loop.update import learn, rollout_metrics
from treadle.monitor.metrics import Metrics
from treadle.producers.feed import Feed
from treadle.producers.flat_groups import OnlyFlatGroups
from treadle.queue.sqlite import SqliteQueue
from treadle.run.folder import RunFolder
from treadle.run.teacher import Teacher, teacher_metrics
from treadle.runtime.interrupts import Interrupts
from treadle.runtime.threads import LoopThread
from treadle.types import Learner, Sampler, Trajectory

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Trainer:
    config: Config
    folder: RunFolder
    algorithm: Algorithm
    sampler: Sampler
    learner: Learner
    reference: str | None
    """The learner's adapter that holds the step-0 policy. None is the model as loaded."""
    teacher: Teacher | None
    queue: SqliteQueue
    feed: Feed
    examiner: Evaluator
    background: LoopThread
    dtype: str
    usage: Callable[[], Metrics]
    reports: Sequence[Callable[[Metrics], None]]
    stopwatch: Stopwatch
    finished: int | None
    """The step that the learner's weights belong to. None while they belong to no whole step."""
    interrupts: Interrupts = field(default_factory=Interrupts)

    def run(self) -> None:
        start = self.finished or 0
        with self.interrupts.deferred():
            try:
                self._publish(start)
                self._evaluate(start)
                last = self._train(start)
                self.feed.finish()
                self._save()
                self._evaluate(last, last=True)
            except BaseException as error:
                if isinstance(error, Diverged | LearnerLost):
                    self.finished = None
                self._save_after_failure()
                raise

    def _train(self, start: int) -> int:
        """Returns the last step that was made."""
        for step in range(start + 1, self.config.steps + 1):
            try:
                with self.stopwatch.step(step):
                    self._step(step)
            except OnlyFlatGroups as stop:
                if not stop.follows_learning(self.folder.metrics.read()):
                    raise
                log.warning("Ending at step %d, as these prompts have no more to teach: %s.", step - 1, stop.finding)
                return step - 1
            if step % self.config.checkpoint.every == 0 or step == self.config.steps:
                self._save()
            self._evaluate(step)
        return self.config.steps

    def _step(self, step: int) -> None:
        with self.stopwatch.phase("rollout"):
            trajectories, dropped = self.feed.gather(step, self.interrupts)
            self.sampler.release_memory()
            teacher_logprobs = self._wait(self.teacher.logprobs(trajectories)) if self.teacher else None
        with self.stopwatch.phase("train"):
            metrics = {"step": step, **rollout_metrics(trajectories), **dropped}
            metrics |= self._learn(step, trajectories, teacher_logprobs)
        with self.stopwatch.phase("publish"):
            self._publish(step)
        metrics |= audit_ledger(self.queue.ledger()) | self.usage() | self.stopwatch.metrics()
        self._log(metrics)
        self.finished = step
        audit_step(metrics, trajectories, self.dtype)

    def _learn(self, step: int, trajectories: list[Trajectory], teacher_logprobs: list[np.ndarray] | None) -> Metrics:
        metrics = teacher_metrics(trajectories, teacher_logprobs)
        if self.config.queue.source == "local" and any_stale(trajectories, step - 1):
            metrics |= self._wait(probe_gap(self.sampler, self.learner, trajectories))
        try:
            return metrics | learn(
                *(self.learner, self.algorithm, self.queue, trajectories),
                version=step - 1,
                adam=self.config.optimizer.at(step, self.config.steps),
                reference=self.reference,
                teacher_logprobs=teacher_logprobs,
                before_update=self._leave_step,
            )
        except GradientNotFinite:
            self.finished = step - 1
            raise

    def _publish(self, version: int) -> None:
        weights = self.learner.publish(version)
        self.sampler.update_weights(weights)
        self.feed.announce(weights)

    def _leave_step(self) -> None:
        self.finished = None

    def _wait(self, pending: Coroutine[Any, Any, T]) -> T:
        return self.interrupts.result(self.background.submit(pending))

    def _evaluate(self, step: int, *, last: bool = False) -> None:
        if self.examiner.due(step, last=last):
            self._log(self.examiner.run(step, self.interrupts))

    def _log(self, metrics: Metrics) -> None:
        self.folder.metrics.append(metrics)
        for report in self.reports:
            report(metrics)

    def _save(self) -> None:
        if self.finished and self.finished not in self.folder.checkpoint_steps():
            self.queue.db.sync()  # A checkpoint must never be on disk before the record of what it consumed.
            self.folder.save_checkpoint(self.finished, self.learner, self.config.checkpoint.keep)
            self.feed.retire(self.finished)

    def _save_after_failure(self) -> None:
        try:
            self._save()
        except Exception as error:  # The failure that brought us here is the one to raise.
            log.warning("Step %s could not be saved: %s", self.finished, error)
        if steps := self.folder.checkpoint_steps():
            log.info("Step %d is saved. Run the same command to resume, without any --from-step.", steps[-1])
