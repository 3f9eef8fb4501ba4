"""The callbacks that a program passes to `treadle.train`."""

import enum
import inspect
import logging
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.loop.callbacks.base import Callback, RunState
from treadle.monitor.metrics import Metrics
from treadle.runtime.threads import run_to_end

log = logging.getLogger(__name__)

HOOKS = {
    "on_step": ("step", "metrics"),
    "on_eval": ("step", "metrics"),
    "on_checkpoint": ("step", "path"),
    "on_end": (),
}


class _Signal(enum.Enum):
    STOP = enum.auto()


STOP = _Signal.STOP
"""A callback returns it to end the run after this step, which is saved and evaluated."""


class UsersCallbacks(Callback):
    """One that raises is reported, and the run goes on."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
            raise TreadleError(f"callbacks must be a list, not a {type(callbacks).__name__}.")
        self._callbacks = [_checked(callback) for callback in callbacks]
        self.state: RunState | None = None
        self._metrics: Metrics = {}

    def on_metrics(self, metrics: Metrics) -> None:
        if "time/eval" in metrics:
            self.call("on_eval", int(metrics["step"]), dict(metrics))
        else:
            self._metrics = metrics

    def after_step(self, step: int) -> None:
        self.call("on_step", step, dict(self._metrics))

    def on_checkpoint(self, step: int, path: Path) -> None:
        self.call("on_checkpoint", step, path)

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            name = f"{type(callback).__name__}.{hook}"
            try:
                result = getattr(callback, hook, lambda *_: None)(*arguments)
                result = run_to_end(result) if inspect.iscoroutine(result) else result
            except (Exception, SystemExit) as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{Path(frame.filename).name}, line {frame.lineno}"
                log.warning("%s raised %s: %.500s (%s). The run goes on.", name, type(error).__name__, error, where)
                continue
            if result is STOP and self.state:
                self.state.stop = f"{name} returned STOP"


def _checked(callback: Any) -> Any:
    wanted = ", ".join(f"{hook}({', '.join(names)})" for hook, names in HOOKS.items())
    if inspect.isclass(callback):
        raise TreadleError(f"The callback {callback.__name__} is a class. Pass an instance: {callback.__name__}().")
    name = getattr(callback, "__name__", type(callback).__name__)
    hooks = [each for each in dir(callback) if each.startswith("on_") and callable(getattr(callback, each))]
    if not hooks or (unknown := [hook for hook in hooks if hook not in HOOKS]):
        has = f"has {unknown[0]}, which is never called" if hooks else "has no method to call"
        raise TreadleError(f"The callback {name} {has}. A callback has some of {wanted}.")
    for hook in hooks:
        try:
            inspect.signature(getattr(callback, hook)).bind(*HOOKS[hook])
        except TypeError as error:
            raise TreadleError(f"{name}.{hook} must take ({', '.join(HOOKS[hook])}): {error}.") from None
    return callback
