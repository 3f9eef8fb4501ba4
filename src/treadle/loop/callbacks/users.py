"""The callbacks that a program passes to `treadle.train`."""

import enum
import inspect
import logging
from asyncio import CancelledError
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.loop.callbacks.base import Callback, RunState
from treadle.monitor.metrics import Metrics
from treadle.runtime.threads import LoopThread
from treadle.usercode import children
from treadle.usercode.blame import describe, raised_at
from treadle.usercode.deadline import OutOfTime, time_limit

log = logging.getLogger(__name__)

TIMEOUT = 600.0
"""Seconds for one call, unless the callback has a `timeout` of its own."""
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
    """Calls the user's callbacks. One that raises or runs out of time is reported, and the run goes on."""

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
            method = getattr(callback, hook, None)
            if not callable(method):
                continue
            name = f"{type(callback).__name__}.{hook}"
            seconds = getattr(callback, "timeout", TIMEOUT)
            try:
                with self.state.stalls.waiting_for(f"the callback {name}") if self.state else nullcontext():
                    result = _call(method, arguments, seconds)
            except OutOfTime as error:
                log.warning("%s was stopped after %g s%s. The run goes on.", name, seconds, raised_at(error))
            except (Exception, SystemExit, CancelledError) as error:
                log.warning("%s raised %s. The run goes on.", name, describe(error))
            else:
                if result is STOP and self.state:
                    self.state.stop = f"{name} returned STOP"


def _call(method: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
    started: children.Started = []
    loop = LoopThread("callback", new_loop=children.NotingLoop)
    with closing(loop), children.noting(started), children.on_this_thread():
        try:
            with time_limit(seconds):
                result = method(*arguments)
                return loop.submit(result).result() if inspect.iscoroutine(result) else result
        except OutOfTime:
            children.end(children.still_running(started))
            raise


def _checked(callback: Any) -> Any:
    wanted = ", ".join(f"{hook}({', '.join(names)})" for hook, names in HOOKS.items())
    if inspect.isclass(callback):
        raise TreadleError(f"The callback {callback.__name__} is a class. Pass an instance: {callback.__name__}().")
    name = getattr(callback, "__name__", type(callback).__name__)
    hooks = [each for each in dir(callback) if each.startswith("on_") and callable(getattr(callback, each))]
    unknown = [hook for hook in hooks if hook not in HOOKS]
    if not hooks or unknown:
        has = f"has {unknown[0]}, which is never called" if hooks else "has no method to call"
        raise TreadleError(f"The callback {name} {has}. A callback has some of {wanted}.")
    seconds = getattr(callback, "timeout", TIMEOUT)
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise TreadleError(f"{name}.timeout must be the seconds that one call may take, not {seconds!r:.40}.")
    for hook in hooks:
        try:
            inspect.signature(getattr(callback, hook)).bind(*HOOKS[hook])
        except TypeError as error:
            raise TreadleError(f"{name}.{hook} must take ({', '.join(HOOKS[hook])}): {error}.") from None
    return callback
