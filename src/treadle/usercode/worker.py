"""One worker process, as its parent sees it."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import pickle
import queue
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import cloudpickle

from treadle.usercode.blame import PLACES_IN_WORKERS, Described, Displaced, describe, place_in_dump, timeout_at
from treadle.usercode.importing import UsersFile
from treadle.usercode.serving import load
from treadle.usercode.wire import BEAT_SECONDS, Call, Inbox, Message, send

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0
"""A worker can miss its beats for this long through no fault of users' code."""
EXIT_SECONDS = 5.0
"""For users' `atexit` functions, and for their files to be flushed."""
LOAD_SECONDS = 600.0

_STREAMS = ("stdout", "stderr")
_PROGRAM = """import json, sys
sys.path[:], descriptors, sys.argv = json.loads(sys.argv[1])
from treadle.usercode.serving import main
main(*descriptors)"""
# Its input ends when the parent does, however that came about. A worker that is stuck in C code could not notice.
_GUARD = 'read line; kill -s KILL -- "-$0"'


@dataclass(frozen=True)
class Surroundings:
    """What a worker starts with. One that replaces another gets the same."""

    path: list[str] = field(default_factory=lambda: [str(entry) for entry in sys.path])
    variables: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    folder: Path = field(default_factory=Path.cwd)


@dataclass(eq=False)
class _Pending:
    patience: float
    on_main: bool
    outcome: Future[Any] = field(default_factory=Future)
    held_up: bool = False
    """Whether the worker stood still while it had other calls too."""


class UsersWorker:
    """Takes any number of calls at once, from any thread or loop. It starts in the background.

    A call raises TimeoutError at its limit, `Described` if it raised or crashed, and `Displaced` if it came to grief
    by what may have been another call's fault.
    """

    def __init__(self, title: str, surroundings: Surroundings, first_calls: list[Call], *, alone: bool = False) -> None:
        self._title = title
        self._surroundings = surroundings
        self._alone = alone
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._loads: dict[UsersFile, Future[Any]] = {}
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._stopping = False
        self._ended = False
        self.pid: int | None = None
        self._thread = threading.Thread(target=self._live, name="treadle-worker", daemon=True)
        self.first_calls = [self.submit(call)[1] for call in first_calls]
        self._thread.start()

    @property
    def usable(self) -> bool:
        return not (self._stopping or self._ended)

    @property
    def idle(self) -> bool:
        return not self._pending

    def load(self, file: UsersFile) -> Future[Any]:
        with self._lock:
            if file not in self._loads:
                self._loads[file] = self.submit(Call(load, (file,), LOAD_SECONDS, on_main=True))[1]
            return self._loads[file]

    def submit(self, call: Call) -> tuple[int, Future[Any]]:
        request = cloudpickle.dumps(call)
        pending = _Pending(call.patience or call.seconds or float("inf"), call.on_main)
        pending.outcome.set_running_or_notify_cancel()
        with self._lock:
            number = next(self._numbers)
            if self.usable:
                self._pending[number] = pending
                self._outbox.put((number, request))
            else:
                pending.outcome.set_exception(Displaced(""))
        return number, pending.outcome

    async def ask(self, call: Call) -> Any:
        number, outcome = self.submit(call)
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError as cancelled:
            self._outbox.put((number, None))
            try:
                await asyncio.wait_for(asyncio.wrap_future(outcome), GRACE_SECONDS)
            except Exception as error:
                cancelled.__context__ = error  # It knows the line that was cut off.
            raise

    def stop(self) -> None:
        """Asks it to exit. It is killed if it does not."""
        with self._lock:
            self._stopping = True
            self._outbox.put(None)

    def join(self, seconds: float | None = None) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _live(self) -> None:
        frozen = False
        place = ""
        try:
            with contextlib.ExitStack() as stack:
                stacks = stack.enter_context(tempfile.TemporaryFile())
                process, channel = self._start(stack, stacks)
                frozen = self._listen(process, channel)
                if frozen:
                    process.send_signal(signal.SIGUSR2)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
                stacks.seek(0)
                place = place_in_dump(stacks.read().decode(errors="replace"))
            cause = "stood still" if frozen else _ending(process.returncode)
        except Exception as error:
            cause = f"could not be run: {describe(error)}"
        self._fail_all(cause, place, frozen)

    def _start(self, stack: contextlib.ExitStack, stacks: IO[bytes]) -> "tuple[subprocess.Popen[bytes], socket.socket]":
        channel, theirs = socket.socketpair()
        stack.enter_context(channel)
        with theirs:
            descriptors = [theirs.fileno(), stacks.fileno()]
            settings = json.dumps([self._surroundings.path, descriptors, sys.argv[:1] or [""]])
            # In sessions of their own, both are out of reach of the terminal's Ctrl-C.
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, settings],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                env=self._surroundings.variables,
                cwd=self._surroundings.folder,
            )
        self.pid = process.pid
        stack.callback(_kill_group, process)
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(process.pid)], stdin=subprocess.PIPE, start_new_session=True
        )
        stack.enter_context(guard)
        stack.callback(guard.kill)
        threading.Thread(target=self._write, args=(channel,), name="treadle-worker", daemon=True).start()
        return process, channel

    def _write(self, channel: socket.socket) -> None:
        """Sends the calls. It has a thread of its own, since a worker that stands still reads nothing."""
        with contextlib.suppress(OSError):  # It has ended, which `_listen` finds too.
            while message := self._outbox.get():
                send(channel, message)
            channel.shutdown(socket.SHUT_WR)

    def _listen(self, process: "subprocess.Popen[bytes]", channel: socket.socket) -> bool:
        """Reads messages until the worker ends or must be ended. Returns whether it stands still.

        No wait counts for more than a beat, so that a pause of this process is not held against the worker.
        """
        inbox = Inbox(channel)
        started = False
        silent = 0.0
        exiting = 0.0
        with selectors.DefaultSelector() as selector, contextlib.suppress(EOFError):
            selector.register(channel, selectors.EVENT_READ)
            while exiting < EXIT_SECONDS:
                before = time.monotonic()
                ready = selector.select(BEAT_SECONDS)
                if not ready and process.poll() is not None:  # A fork of it keeps the socket open.
                    break
                messages = inbox.read() if ready else []
                for message in messages:
                    self._receive(message)
                waited = min(time.monotonic() - before, BEAT_SECONDS)
                if self._stopping:
                    exiting += waited
                silent = silent + waited if started and self._pending else 0.0
                if any(kind not in _STREAMS for _, kind, _ in messages):  # Code that blocks the loop can still print.
                    started = True
                    silent = 0.0
                if silent > GRACE_SECONDS and self._is_too_long(silent):
                    return True
        return False

    def _is_too_long(self, silent: float) -> bool:
        with self._lock:
            calls = list(self._pending.values())
        if len(calls) > 1:
            for call in calls:
                call.held_up = True
        return any(silent > call.patience + GRACE_SECONDS for call in calls)

    def _receive(self, message: Message) -> None:
        number, kind, content = message
        if kind == "beat":
            if content is not None:
                PLACES_IN_WORKERS[id(self)] = content
        elif kind in _STREAMS:
            with contextlib.suppress(AttributeError, OSError, ValueError):  # There is no stream, or it is closed.
                getattr(sys, kind).write(content.decode(errors="replace"))
                getattr(sys, kind).flush()
        else:
            PLACES_IN_WORKERS.pop(id(self), None)
            with self._lock:
                call = self._pending.pop(number)
            if call.on_main and kind == "late":  # Its main thread may still be in that call.
                self._report_loss("ran out of time on its main thread", content)
                self.stop()
            if kind == "late" and call.held_up:
                kind = "displaced"
            try:
                call.outcome.set_result(_outcome(kind, content))
            except Exception as error:
                call.outcome.set_exception(error)

    def _report_loss(self, cause: str, place: str) -> None:
        if not (self._alone or self._stopping):
            log.warning("The process that runs %s %s%s. A new one imports it afresh.", self._title, cause, place)

    def _fail_all(self, cause: str, place: str, frozen: bool) -> None:
        with self._lock:
            self._ended = True
            calls = list(self._pending.values())
            self._pending = {}
            self._outbox.put(None)
        PLACES_IN_WORKERS.pop(id(self), None)
        if frozen and len(calls) > 1:  # The stacks do not show which of them is at fault.
            place = ""
        self._report_loss(cause, place)
        for call in calls:
            if len(calls) > 1 or self._stopping:
                call.outcome.set_exception(Displaced(place))
            elif frozen:
                call.outcome.set_exception(timeout_at(place))
            else:
                call.outcome.set_exception(Described(f"Crash: its process {cause}{place}"))


class RefusedInWorker(Described):
    """The worker raised a TreadleError, with this `message`."""

    def __init__(self, message: str, description: str) -> None:
        super().__init__(description)
        self.message = message


def _outcome(kind: str, content: Any) -> Any:
    if kind == "value":
        return pickle.loads(content)
    if kind == "refused":
        raise RefusedInWorker(*content)
    if kind == "late":
        raise timeout_at(content)
    raise Displaced(content) if kind == "displaced" else Described(content)


def _ending(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"ended with a signal, {signal.strsignal(-status)}"


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    """Kills the worker, and the processes that users' code has left running."""
    with contextlib.suppress(ProcessLookupError, PermissionError):  # Nothing of it is left.
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
