"""The training loop."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from treadle.algorithms.algorithm import Algorithm
from treadle.background import LoopThread
from treadle.errors import Diverged, GradientNotFinite
from treadle.files import write_atomically
from treadle.loop.audit import audit_ledger, audit_step, probe_gap
from treadle.loop.config import Config
from treadle.loop.evaluation import evaluate
from treadle.loop.feed import Feed
from treadle.loop.folder import RunFolder
from treadle.loop.inputs import Inputs
from treadle.loop.interrupts import Interrupts
from treadle.loop.update import accumulate, apply, rollout_metrics
from treadle.metrics import Metrics
from treadle.queue.sqlite import SqliteQueue
from treadle.types import Learner, Sampler, Trajectory

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Trainer:
    config: Config
    folder: RunFolder
    inputs: Inputs
    algorithm: Algorithm
    sampler: Sampler
    learner: Learner
    queue: SqliteQueue
    feed: Feed
    background: LoopThread
    dtype: str
    report: Callable[[Metrics], None]
    finished: int | None
    """The step that the learner's weights belong to. None while they belong to no whole step."""
    interrupts: Interrupts = field(default_factory=Interrupts)

    def run(self) -> None:
        start, config = self.finished or 0, self.config
        with self.interrupts.deferred():
            try:
                self._publish(start)
                logged = {key for line in self.folder.metrics.read() if line["step"] == start for key in line}
                if not logged.issuperset(f"eval/{name}/score" for name in self.inputs.eval_sets):
                    self._evaluate(start)
                for step in range(start + 1, config.steps + 1):
                    self.interrupts.check()
                    self._step(step)
                    if step % config.checkpoint.every == 0 or step == config.steps:
                        self._save()
                    self._evaluate(step)
                self.feed.finish()
            except BaseException as error:
                if isinstance(error, Diverged):
                    self.finished = None
                self._save_after_failure()
                raise

    def _step(self, step: int) -> None:
        began = time.perf_counter()
        trajectories = self.feed.gather(step, self.interrupts)
        self.sampler.release_memory()
        sampled = time.perf_counter()

        metrics = {"step": step, **rollout_metrics(trajectories)}
        metrics |= accumulate(self.learner, self.algorithm, self.queue, trajectories, step - 1)
        if "gap/on_policy" not in metrics and self.config.queue.source == "local":
            metrics |= self._probe_gap(trajectories)
        self.finished = None
        try:
            metrics |= apply(self.learner, self.config.optimizer.at(step, self.config.steps))
        except GradientNotFinite:
            self.finished = step - 1
            raise
        self._publish(step)
        ended = time.perf_counter()

        metrics |= audit_ledger(self.queue.ledger())
        metrics |= {"time/rollout": sampled - began, "time/train": ended - sampled, "time/step": ended - began}
        self._log(metrics)
        self.finished = step
        audit_step(metrics, trajectories, self.dtype)

    def _publish(self, version: int) -> None:
        weights = self.learner.publish(version)
        self.sampler.update_weights(weights)
        self.feed.announce(weights)

    def _probe_gap(self, trajectories: list[Trajectory]) -> Metrics:
        pending = probe_gap(self.sampler, self.learner, trajectories)
        return self.interrupts.result(self.background.submit(pending))

    def _evaluate(self, step: int) -> None:
        every, inputs = self.config.eval.every, self.inputs
        if not inputs.eval_sets or not (step in (0, self.config.steps) or (every and step % every == 0)):
            return
        began = time.perf_counter()
        pending = evaluate(self.config, inputs.eval_sets, inputs.eval_environment, self.sampler)
        evaluation = self.interrupts.result(self.background.submit(pending))
        self.folder.evaluation(step).parent.mkdir(exist_ok=True)
        write_atomically(self.folder.evaluation(step), evaluation.json_lines())
        self._log({"step": step, **evaluation.metrics(), "time/eval": time.perf_counter() - began})

    def _log(self, metrics: Metrics) -> None:
        self.folder.metrics.append(metrics)
        self.report(metrics)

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
