"""The worker process. Its main thread imports users' files, and one event loop takes their calls.

That loop sends the beats too. If users' code blocks it, or keeps the interpreter's lock, the parent ends the process.
"""

import asyncio
import contextlib
import faulthandler
import importlib
import io
import os
import pickle
import queue
import re
import signal
import socket
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.runtime.threads import LoopThread
from treadle.usercode import children
from treadle.usercode.alarms import alarms_diverted, own_alarms
from treadle.usercode.blame import FAULTS, describe, is_users, raised_at, task_at, users_places
from treadle.usercode.deadline import CALL_DEADLINE, WATCH, Watch, calling_users_code
from treadle.usercode.importing import UsersFile
from treadle.usercode.threads import MAIN_THREAD, Calls, CallThread, call_plain
from treadle.usercode.wire import BEAT_SECONDS, Call, Inbox, Kind, send

BEATS_PER_REPORT = 8
"""After this many beats with no call ending, the parent is told where the calls are."""

AT_EXIT = contextlib.ExitStack()
"""What calls have opened for later calls."""

_LATE_IMPORT = re.compile(rb"^[ \t]+(from|import) transformers\b", re.MULTILINE)

_for_main: Calls = queue.SimpleQueue()


async def load(file: UsersFile) -> None:
    await call_plain(file.module)
    await call_plain(_import_transformers_early)


def _import_transformers_early() -> None:
    """transformers replaces itself in `sys.modules`. Of calls that race to import it, most get the empty first one."""
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    own = [Path(file) for file in files if isinstance(file, str) and file.endswith(".py") and is_users(file)]
    if any(file.is_file() and _LATE_IMPORT.search(file.read_bytes()) for file in own):
        importlib.import_module("transformers")


@dataclass(eq=False)
class _Request:
    number: int
    call: Call
    wanted: bool = True
    cut_off: asyncio.Timeout | None = None
    """Set while the call is under way, and can be cut off."""


@dataclass(eq=False)
class _Session:
    """Calls that one task makes in turn. Most sessions are one call."""

    waiting: asyncio.Queue[_Request] = field(default_factory=asyncio.Queue)
    watch: Watch = field(default_factory=Watch)
    current: _Request | None = None
    task: "asyncio.Task[None] | None" = None


class _Server:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._sending = threading.RLock()
        self._loop = LoopThread("calls", new_loop=children.NotingLoop)
        self._requests: dict[int, _Request] = {}
        self._sessions: dict[object, _Session] = {}
        self._main_thread = asyncio.Lock()
        self._quiet_beats = 0
        self.ended = False

    def send(self, number: int, kind: Kind, content: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # The parent has gone, as `listen` finds too.
            send(self._channel, (number, kind, content))

    def listen(self) -> None:
        inbox = Inbox(self._channel)
        self._loop.submit(self._beat())
        with contextlib.suppress(EOFError):
            while True:
                for number, pickled in inbox.read():
                    self._receive(number, pickled)
        self.ended = True
        self._loop.close()
        _for_main.put(None)

    def _receive(self, number: int, pickled: bytes | None) -> None:
        """Takes a call, or its cancellation. It is not on the loop, since unpickling may import for a long time."""
        if pickled is None:
            self._loop.submit(self._cancel(number))
            return
        try:
            call = pickle.loads(pickled)
        except FAULTS as error:
            self.send(number, "raised", describe(error))
        else:
            self._loop.submit(self._accept(_Request(number, call)))

    async def _beat(self) -> None:
        while True:
            self._quiet_beats += 1
            reports = self._requests and not self._quiet_beats % BEATS_PER_REPORT
            self.send(0, "beat", users_places() if reports else None)
            for key, session in list(self._sessions.items()):
                if session.current and session.task and session.watch.is_overdue():
                    self._reply(session.current, "late", task_at(session.task))
                    children.end(children.still_running(session.watch.started))
                    self._drop(key)
            await asyncio.sleep(BEAT_SECONDS)

    async def _cancel(self, number: int) -> None:
        if request := self._requests.get(number):
            request.wanted = False
            if request.cut_off:
                request.cut_off.reschedule(0)

    async def _accept(self, request: _Request) -> None:
        self._requests[request.number] = request
        key = request if request.call.session is None else request.call.session
        if key in self._sessions:
            self._sessions[key].waiting.put_nowait(request)
        elif request.call.opens or request.call.closes:
            session = self._sessions[key] = _Session(current=request, task=asyncio.current_task())
            await self._serve(session, request)
            self._drop(key)
        else:  # Its session has been given up.
            self._reply(request, "displaced", "")

    async def _serve(self, session: _Session, request: _Request) -> None:
        WATCH.set(session.watch)
        while True:
            async with self._main_thread if request.call.on_main else contextlib.nullcontext():
                outcome = await _run(request) if request.wanted else ("displaced", "")
            if request.number not in self._requests:  # It has been given up.
                return
            self._reply(request, *outcome)
            if request.call.closes:
                return
            request = session.current = await session.waiting.get()

    def _reply(self, request: _Request, kind: Kind, content: Any) -> None:
        if self._requests.pop(request.number, None):
            self._quiet_beats = 0
            self.send(request.number, kind, content)

    def _drop(self, key: object) -> None:
        session = self._sessions.pop(key, None)
        while session and not session.waiting.empty():
            self._reply(session.waiting.get_nowait(), "displaced", "")


async def _run(request: _Request) -> tuple[Kind, Any]:
    call = request.call
    deadline = asyncio.timeout(call.seconds)
    cut_off = asyncio.timeout(None)
    CALL_DEADLINE.set(deadline)
    MAIN_THREAD.set(CallThread.borrowing(threading.main_thread(), _for_main) if call.on_main else None)
    try:
        async with cut_off, deadline:
            request.cut_off = None if call.on_main else cut_off  # The main thread cannot be replaced, so it finishes.
            with calling_users_code(deadline, cut_off), own_alarms():
                value = await call.function(*call.arguments)
        return "value", pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (*FAULTS, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():  # The loop is closing.
            raise
        if deadline.expired() or cut_off.expired():
            return "late", raised_at(error)
        if isinstance(error, TreadleError):
            return "refused", (str(error), describe(error))
        return "raised", describe(error)
    finally:
        request.cut_off = None
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # Users' code may have closed or replaced it.
                stream.flush()


class _Output(io.RawIOBase):
    """What is printed goes to the parent's stream, which a notebook or a progress bar may have replaced."""

    def __init__(self, server: _Server, kind: Kind, descriptor: int) -> None:
        self._server = server
        self._kind = kind
        self._descriptor = descriptor
        self._pid = os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A fork must not speak for the worker.
            return os.write(self._descriptor, data)
        self._server.send(0, self._kind, bytes(data))
        return len(data)

    def as_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self, "utf-8", "backslashreplace", line_buffering=True)  # type: ignore[arg-type]


def main(channel_descriptor: int, stacks_descriptor: int) -> None:
    channel = socket.socket(fileno=channel_descriptor)
    for descriptor in (channel_descriptor, stacks_descriptor):
        os.set_inheritable(descriptor, False)
    # After a crash, or when the parent ends a worker that stands still, the stacks say which line is to blame.
    faulthandler.enable(stacks_descriptor)
    faulthandler.register(signal.SIGUSR2, stacks_descriptor, chain=True)
    server = _Server(channel)
    sys.stdout = _Output(server, "stdout", 1).as_text()
    sys.stderr = _Output(server, "stderr", 2).as_text()
    with alarms_diverted(), AT_EXIT:
        threading.Thread(target=server.listen, daemon=True).start()
        while not server.ended:
            with contextlib.suppress(SystemExit):  # It was meant for a call that has just ended.
                if call := _for_main.get():
                    call()
