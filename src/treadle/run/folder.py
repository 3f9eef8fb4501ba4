"""A run folder: `config.json`, `device.json`, `metrics.jsonl`, `queue.sqlite`, `evals/` and `checkpoints/`."""

import contextlib
import json
import logging
import re
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError

from treadle.config.run import Config
from treadle.errors import TreadleError, check_format
from treadle.monitor.metrics import MetricsLog
from treadle.run.best import best_of, merits
from treadle.run.fingerprints import reward_fingerprints
from treadle.runtime.files import UNFINISHED, new_folder, remove_folder, write_atomically
from treadle.runtime.hub import read_json
from treadle.types import Learner

FORMAT, DEVICE_FORMAT = 1, 1
LIBRARIES = ("treadle", "torch", "transformers", "tokenizers", "numpy")
LOCK = "lock"

StepChoice = int | Literal["best"] | None

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.queue_path = self.path / "queue.sqlite"
        self._config_path = self.path / "config.json"
        self._device_path = self.path / "device.json"

    @property
    def exists(self) -> bool:
        """Whether it holds a run. A model's folder has a config.json too."""
        return self._config_path.is_file() and {"format", "config"} <= read_json(self._config_path).keys()

    @property
    def warmup(self) -> "RunFolder":
        return RunFolder(self.path / "warmup")

    def check_usable(self) -> None:
        if self.path.is_file():
            raise TreadleError(f"{self.path} is a file. Give --out a folder.")
        ours = (LOCK, self.queue_path.name, "warmup")  # Producers and a warm-up come before the trainer.
        others = [
            entry for entry in self.path.glob("*") if not entry.name.startswith(ours) and entry.suffix != UNFINISHED
        ]
        if others and not self.exists:
            raise TreadleError(f"{self.path} is not empty and holds no run. Choose another folder with --out.")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder for one trainer. The system frees it however the process ends."""
        self.check_usable()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise TreadleError(f"Another run is using {self.path}. Stop it, or choose another --out.") from None
        try:
            yield
        finally:
            lock.release()

    def record(self) -> dict[str, Any]:
        if not self.exists:
            raise TreadleError(f"{self.path} is not a run folder.")
        record = read_json(self._config_path)
        check_format(self._config_path, record["format"], FORMAT)
        return record

    def config(self) -> Config:
        try:
            return Config.model_validate(self.record()["config"])
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise TreadleError(f"{self._config_path} has a bad {key}. Is it from a newer Treadle?") from error

    def write_config(self, config: Config, data_digest: str) -> None:
        record = {
            "format": FORMAT,
            "versions": {library: metadata.version(library) for library in LIBRARIES},
            "data_digest": data_digest,
            "rewards": reward_fingerprints(config),
            "config": config.model_dump(mode="json"),
        }
        write_atomically(self._config_path, json.dumps(record, indent=2) + "\n")

    def write_device(self, record: dict[str, Any]) -> None:
        """What the latest start ran on. No later start needs it."""
        write_atomically(self._device_path, json.dumps({"format": DEVICE_FORMAT, **record}, indent=2) + "\n")

    def planned_pass_tokens(self, device: str) -> int | None:
        """The budget that the latest start's plan chose, if that was on this device."""
        if not self._device_path.exists():
            return None
        record = read_json(self._device_path)
        check_format(self._device_path, record.get("format"), DEVICE_FORMAT)
        plan = record["plan"]
        return plan["pass_tokens"] if plan and plan["followed"] and record["device"] == device else None

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        return _steps_in(self.path / "checkpoints")

    def choose_checkpoint(self, step: StepChoice) -> int:
        """`step` if it has a checkpoint, the best, or the latest."""
        steps = self.checkpoint_steps()
        if not steps:
            raise TreadleError(f"{self.path} has no checkpoint yet.")
        if step == "best":
            return self._best(steps)
        if step is not None and step not in steps:
            raise TreadleError(f"{self.path} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}.")
        return steps[-1] if step is None else step

    def save_checkpoint(self, step: int, learner: Learner) -> None:
        with new_folder(self.checkpoint(step)) as draft:
            learner.save(draft)

    def prune_checkpoints(self, config: Config) -> None:
        steps = self.checkpoint_steps()
        best = best_of(merits(config, self.metrics.read()), steps) if config.checkpoint.best else None
        for old in steps[: -config.checkpoint.keep]:
            if old != best:
                remove_folder(self.checkpoint(old))

    def _best(self, steps: list[int]) -> int:
        if not (config := self.config()).checkpoint.best:
            raise TreadleError(
                f"{self.path} was run without checkpoint.best, so it kept no best. Give a step's number."
            )
        by_step = merits(config, self.metrics.read())
        if (best := best_of(by_step, steps)) is None:
            raise TreadleError(f"No checkpoint of {self.path} has been scored on {config.checkpoint.best!r} yet.")
        if by_step[better := best_of(by_step, [*by_step]) or 0] > by_step[best]:
            log.warning("Step %d is the best checkpoint, but step %d, which has none, scored better.", best, better)
        return best

    def evaluation(self, step: int) -> Path:
        return self.path / "evals" / f"step-{step:06d}.jsonl"

    def forget_after(self, step: int) -> None:
        """Removes what later steps left. Checkpoints go first, newest first, so a crash here leaves a whole run."""
        for later in [saved for saved in reversed(self.checkpoint_steps()) if saved > step]:
            remove_folder(self.checkpoint(later))
        for draft in self.path.glob(f"checkpoints/*{UNFINISHED}"):
            shutil.rmtree(draft)
        for later in [saved for saved in _steps_in(self.path / "evals") if saved > step]:
            self.evaluation(later).unlink()
        self.metrics.forget_after(step)

    def clear(self) -> None:
        self.forget_after(-1)
        for file in sorted(self.path.glob(f"{self.queue_path.name}*"), reverse=True):
            file.unlink()


def _steps_in(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)(\.jsonl)?", entry.name) for entry in folder.glob("*"))
    return sorted(int(name[1]) for name in names if name)
