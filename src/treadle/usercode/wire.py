"""The messages between a worker process and its parent."""

import pickle
import socket
import struct
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Literal

BEAT_SECONDS = 0.25
"""A worker says this often that its event loop still runs."""

_LENGTH = struct.Struct("!Q")

Kind = Literal["value", "refused", "raised", "late", "displaced", "beat", "stdout", "stderr"]
Message = tuple[int, Kind, Any]
"""From a worker: a call's number or 0, what happened, and its content."""


@dataclass(frozen=True)
class Call:
    """`await function(*arguments)`, for a worker to do. The function is one of Treadle's, and travels by its name."""

    function: Callable[..., Coroutine[Any, Any, Any]]
    arguments: tuple[Any, ...] = ()
    seconds: float | None = None
    """Its time limit, which starts when the call does."""
    patience: float | None = None
    """How long the worker may stand still, where that is not the time limit."""
    on_main: bool = False
    """Whether a plain function is called on the main thread. Such calls take turns, and the wait does not count."""
    session: int | None = None
    """The calls of a session are made by one asyncio task, so that one can enter a context and another leave it."""
    opens: bool = True
    closes: bool = True


def send(channel: socket.socket, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    channel.sendall(_LENGTH.pack(len(data)) + data)


class Inbox:
    """Cuts what a socket gives into messages."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._buffer = bytearray()

    def read(self) -> list[Any]:
        """Waits for some bytes, and returns the messages that they complete. Raises EOFError at the end."""
        try:
            data = self._channel.recv(1 << 18)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
