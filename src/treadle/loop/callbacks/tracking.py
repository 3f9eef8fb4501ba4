"""Copies of `metrics.jsonl` for TensorBoard and Weights & Biases. Each start brings them level with that file."""

import hashlib
import importlib.util
import json
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from treadle.config.run import Config, TrackingConfig
from treadle.config.sharing import shared_config
from treadle.errors import TreadleError, check_format, missing_extra
from treadle.loop.callbacks.base import Callback
from treadle.monitor.metrics import Metrics
from treadle.run.folder import RunFolder
from treadle.runtime.files import write_atomically
from treadle.runtime.hub import read_json

log = logging.getLogger(__name__)

FORMAT = 1


class Tracker(Protocol):
    held: int
    """How many lines it had when it was opened."""

    def add(self, line: Metrics) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes TensorBoard's events, anew at each start, so that none is left of a step that was rolled back."""

    held = 0

    def __init__(self, config: Config, folder: RunFolder) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = folder.path / "tensorboard"
        events.mkdir(exist_ok=True)
        for old in events.glob("events.out.tfevents.*.treadle"):
            old.unlink()
        # Not the library's EventFileWriter, whose errors happen on a thread of its own.
        self._writer = RecordWriter((events / f"events.out.tfevents.{time.time():.6f}.treadle").open("wb"))
        self._event = Event
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def add(self, line: Metrics) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in line.items() if key != "step"]
        event = self._event(wall_time=time.time(), step=int(line["step"]), summary={"value": values})
        self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to W&B, whose history only grows. So its run goes on only if it ended in order and was not rolled back."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        import wandb

        self._metrics = folder.metrics
        self._note = folder.path / "wandb.json"
        self._project = config.tracking.wandb
        run_id, self.held = self._earlier()
        self._note.unlink(missing_ok=True)
        self._run = wandb.init(
            project=self._project,
            id=run_id,
            resume="allow" if run_id else None,
            name=folder.path.resolve().name,
            dir=folder.path,
            config=shared_config(config.model_dump(mode="json")),
            allow_val_change=True,
            reinit="create_new",
            # Left alone, it also sends the command line, the terminal's text, the script and the git remote's address.
            settings=wandb.Settings(
                console="off", quiet=True, x_disable_stats=True, x_disable_meta=True, disable_git=True, save_code=False
            ),
        )
        self._sent = self.held
        self._run.define_metric("*", step_metric="step")  # W&B's own step counts lines: an evaluation has its own.

    def add(self, line: Metrics) -> None:
        self._run.log(line, step=self._sent, commit=True)
        self._sent += 1

    def close(self) -> None:
        self._run.finish()
        note = {"format": FORMAT, "id": self._run.id, "lines": self._sent, "digest": self._digest(self._sent)}
        write_atomically(self._note, json.dumps(note) + "\n")

    def _earlier(self) -> tuple[str | None, int]:
        if not self._note.exists():
            return None, 0
        try:
            note = read_json(self._note)
        except TreadleError as error:
            log.warning("%s. The metrics go to a new W&B run.", error)
            return None, 0
        check_format(self._note, note.get("format"), FORMAT)
        return (note["id"], note["lines"]) if note["digest"] == self._digest(note["lines"]) else (None, 0)

    def _digest(self, lines: int) -> str:
        return hashlib.sha256(json.dumps([self._project, self._metrics.read()[:lines]]).encode()).hexdigest()


TRACKERS: dict[str, Callable[[Config, RunFolder], Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
"""The trackers, by the name of their config key, their package and their extra."""


def check_trackers(config: TrackingConfig) -> None:
    for name in TRACKERS:
        if getattr(config, name) and importlib.util.find_spec(name) is None:
            raise missing_extra(f"tracking.{name}", name)


class Trackers(Callback):
    """The trackers that the config asks for. One that fails is given up with a warning, and the run goes on."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._opened: dict[str, Tracker] = {}
        self._failed: set[str] = set()
        for name in TRACKERS:
            if getattr(config.tracking, name):
                self._attempt(name, partial(self._open, name, config, folder))

    def on_metrics(self, metrics: Metrics) -> None:
        for name, tracker in self._opened.items():
            if name not in self._failed:
                self._attempt(name, partial(tracker.add, _numbers(metrics)))

    def close(self) -> None:
        for name, tracker in self._opened.items():
            self._attempt(name, tracker.close)

    def _open(self, name: str, config: Config, folder: RunFolder) -> None:
        tracker = self._opened[name] = TRACKERS[name](config, folder)
        for line in folder.metrics.read()[tracker.held :]:
            tracker.add(_numbers(line))

    def _attempt(self, name: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # Whatever it is, the training is worth more than a copy of its metrics.
            if name not in self._failed:
                log.warning(
                    "tracking.%s failed, and gets no more metrics (%s: %s). They are all in metrics.jsonl, and the "
                    "same command sends them once this is mended.",
                    name,
                    type(error).__name__,
                    error,
                )
            self._failed.add(name)


def _numbers(line: Metrics) -> Metrics:
    return {key: value for key, value in line.items() if value is not None and math.isfinite(value)}
