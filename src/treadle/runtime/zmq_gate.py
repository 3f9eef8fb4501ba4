"""Lets only this account reach the ZeroMQ sockets of a TransferQueue that Treadle starts on loopback.

Those sockets ask for no token and unpickle what they are sent, and other projects' clients know only how to reach them
by TCP. So each is bound in a private folder instead, and a relay holds its port and turns other accounts away.
"""

import contextlib
import socket
import threading
from pathlib import Path
from typing import Any

from treadle.runtime.loopback import is_own_account

LOOPBACK = "127.0.0.1"
BACKLOG = 4096
CHUNK_BYTES = 2**20


def install() -> None:
    """Puts each loopback socket that ZeroMQ binds in this process behind a relay.

    Ray calls it in each of the queue's workers, whose home is the private scratch folder of that Ray.
    """
    import zmq

    bind = zmq.Socket.bind

    def bind_behind_gate(self: Any, address: str) -> Any:
        host, _, port = address.rpartition(":")
        if host != f"tcp://{LOOPBACK}":
            return bind(self, address)
        try:
            listener = socket.create_server((LOOPBACK, int(port)), backlog=BACKLOG)
        except OSError as error:  # TransferQueue then tries another port.
            raise zmq.ZMQError(error.errno) from error
        path = Path.home() / f"queue-{port}"
        bound = bind(self, f"ipc://{path}")
        threading.Thread(target=admit, args=(listener, path), daemon=True).start()
        return bound

    zmq.Socket.bind = bind_behind_gate  # type: ignore[method-assign,assignment]


def admit(listener: socket.socket, path: Path) -> None:
    """Joins this account's connections to the Unix socket at `path`, until the listener is closed."""
    while listener.fileno() >= 0:
        with contextlib.suppress(OSError):  # That client has gone, and ZeroMQ's connect again by themselves.
            client, address = listener.accept()
            threading.Thread(target=_relay, args=(client, address, path), daemon=True).start()


def _relay(client: socket.socket, address: tuple[str, int], path: Path) -> None:
    with client, socket.socket(socket.AF_UNIX) as inner:
        if not is_own_account(address, client.getsockname()):
            return
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        inner.connect(str(path))
        replies = threading.Thread(target=_copy, args=(inner, client), daemon=True)
        replies.start()
        _copy(client, inner)
        replies.join()


def _copy(source: socket.socket, to: socket.socket) -> None:
    with contextlib.suppress(OSError):  # A reset ends the connection as a close does.
        while chunk := source.recv(CHUNK_BYTES):
            to.sendall(chunk)
    with contextlib.suppress(OSError):
        to.shutdown(socket.SHUT_WR)
