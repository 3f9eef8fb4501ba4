"""A run's evaluations: when they are due, and what they leave in its folder."""

import time
from dataclasses import dataclass

from treadle.config.run import Config
from treadle.loop.callbacks.base import Callback, RunState
from treadle.monitor.metrics import Metrics
from treadle.run.best import reason_to_stop
from treadle.run.evaluation import score_sets
from treadle.run.folder import RunFolder
from treadle.run.inputs import Inputs
from treadle.runtime.files import write_atomically
from treadle.types import Learner, Row, Sampler, Task

HELD_OUT_BATCH = 64


@dataclass(frozen=True)
class Evaluator(Callback):
    config: Config
    folder: RunFolder
    inputs: Inputs
    sampler: Sampler
    learner: Learner
    state: RunState

    def after_step(self, step: int) -> None:
        if self._due(step, last=False):
            self._record(step)
            self._consider_stopping()

    def on_start(self, step: int) -> None:
        self.after_step(step)
        self._consider_stopping()

    def _consider_stopping(self) -> None:
        if self.config.eval.stop_at is not None or self.config.eval.patience:
            self.state.stop = self.state.stop or reason_to_stop(self.config, self.state.evaluations)

    def on_end(self, step: int) -> None:
        if self._due(step, last=True):
            self._record(step)

    def _record(self, step: int) -> None:
        with self.state.stalls.waiting_for(f"the evaluation of step {step}"):
            self.state.log(self._evaluate(step))

    def _due(self, step: int, *, last: bool) -> bool:
        every, measure = self.config.eval.every, "score" if self.config.grades_evaluations else "loss"
        scheduled = last or step in (0, self.config.steps) or (every and step % every == 0)
        if not (scheduled and self.inputs.evaluations):
            return False
        logged = {key for line in self.state.evaluations if line["step"] == step for key in line}
        return not logged.issuperset(f"eval/{name}/{measure}" for name in self.inputs.evaluations)

    def _evaluate(self, step: int) -> Metrics:
        began, sets = time.perf_counter(), self.inputs.evaluations
        if self.config.grades_evaluations:
            evaluation = self.state.wait(score_sets(self.config, sets, self.sampler))
            self.folder.evaluation(step).parent.mkdir(exist_ok=True)
            write_atomically(self.folder.evaluation(step), evaluation.json_lines())
            metrics = evaluation.metrics()
        else:
            metrics = {f"eval/{name}/loss": self._held_out_loss(source.tasks) for name, source in sets.items()}
        return {"step": step, **metrics, **self.inputs.leaks, "time/eval": time.perf_counter() - began}

    def _held_out_loss(self, tasks: list[Task]) -> float:
        total, tokens = 0.0, 0
        for first in range(0, len(tasks), HELD_OUT_BATCH):
            self.state.interrupts.check()
            parts = map(self.inputs.demonstrator.trajectories, tasks[first : first + HELD_OUT_BATCH])
            rows = [Row(tokens=t.tokens, mask=t.mask, images=t.images) for episode in parts for t in episode]
            total -= sum(float(logprobs.sum()) for logprobs in self.learner.forward(rows).logprobs)
            tokens += sum(int(row.mask.sum()) for row in rows)
        return total / tokens
