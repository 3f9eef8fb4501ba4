"""What a callback is told, and what it may ask of the run."""

import math
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from treadle.monitor.metrics import Metrics, MetricsLog
from treadle.queue.progress import Progress
from treadle.runtime.interrupts import Interrupts
from treadle.runtime.stalls import StallWatch
from treadle.runtime.threads import LoopThread
from treadle.types import Trajectory

T = TypeVar("T")


class Callback:
    """Hooks into the training loop. Callbacks are called in order, on the trainer's thread."""

    def on_start(self, step: int) -> None:
        """The sampler has the weights of `step`, from which the run goes on."""

    def on_episodes(self, trajectories: list[Trajectory]) -> None:
        """A step's episodes are about to be trained on."""

    def on_metrics(self, metrics: Metrics) -> None:
        """A line has been added to `metrics.jsonl`."""

    def after_step(self, step: int) -> None:
        """The step is trained, published and logged."""

    def on_checkpoint(self, step: int, path: Path) -> None:
        """The step has been saved."""

    def on_end(self, step: int) -> None:
        """`step` was the last."""

    def on_failure(self, error: BaseException) -> None:
        """An error or Ctrl-C is on its way up."""


@dataclass(kw_only=True)
class RunState:
    """What the trainer and its callbacks share."""

    metrics: MetricsLog
    evaluations: list[Metrics]
    """The evaluations' lines of the metrics, so that no step has to read the file."""
    background: LoopThread
    finished: int | None
    """The step that the learner's weights belong to. None while they belong to no whole step."""
    progress: Progress | None = None
    """The queue's progress after the last step that was made since the run started."""
    callbacks: list[Callback] = field(default_factory=list)
    interrupts: Interrupts = field(default_factory=Interrupts)
    stalls: StallWatch = field(default_factory=StallWatch)
    stop: str | None = None
    """A callback's reason to end the run before its next step."""

    def log(self, metrics: Metrics) -> None:
        self.metrics.append(metrics)
        if "time/eval" in metrics:
            self.evaluations.append({key: value for key, value in metrics.items() if not math.isnan(value)})
        for callback in self.callbacks:
            callback.on_metrics(metrics)

    def wait(self, pending: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine to its end, unless Ctrl-C comes first."""
        return self.interrupts.result(self.background.submit(pending))
