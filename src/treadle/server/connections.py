"""Shares the process's open files among tenants, so that no connection is dropped for want of one."""

import asyncio
import logging
import socket
import time
from collections import Counter
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.chat_api.refusals import Busy, Refusal
from treadle.chat_api.replies import error_response
from treadle.runtime.open_files import allow_more_files
from treadle.server.requests import tenant_of

log = logging.getLogger(__name__)

OWN_FILES = 192
"""For the model, checkpoints and workers."""
IDLE_SECONDS, UPLOAD_SECONDS = 2.0, 30.0
"""How long a connection may be silent, or take to send a body, while others wait."""
FULL_SECONDS = 0.005


def most_connections() -> int:
    files = allow_more_files()
    return max(files - OWN_FILES, files // 4)


def _try_again(reason: str) -> Response:
    reply = error_response(Busy.status, f"{reason} Try again.", Busy.code)
    reply.headers["connection"] = "close"
    return reply


def _as_bytes(reply: Response) -> bytes:
    status = HTTPStatus(reply.status_code)
    head = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), *map(b": ".join, reply.raw_headers)]
    return b"\r\n".join([*head, b"", reply.body])


_NO_ROOM = _as_bytes(_try_again("The server has no connection to spare."))


class FairShare:
    """A tenant may have as many requests open as there are places still free, so some are always left for another."""

    def __init__(self, app: ASGIApp, places: int) -> None:
        self._app, self._places, self._open = app, places, Counter[str]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            tenant = tenant_of(scope) if scope["type"] == "http" else None
        except Refusal:  # Its route refuses it, or needs no key.
            tenant = None
        if tenant is None:
            return await self._app(scope, receive, send)
        if self._open[tenant] >= self._places - self._open.total():
            message: Message = {"more_body": True}
            while message.get("more_body"):  # A client that is cut off while it sends sees no answer.
                message = await receive()
            return await _try_again(f"This key has {self._open[tenant]} requests open.")(scope, receive, send)
        self._open[tenant] += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._open -= Counter([tenant])


class PatientServer(uvicorn.Server):
    """At its limit it leaves new connections waiting in the kernel, where an event loop would accept and drop them."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, places: int) -> None:
        super().__init__(config)
        self._listener, self._places, self._opening = listener, places, set[asyncio.Task[Any]]()
        self._idle_since: dict[Any, tuple[object, float]] = {}

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown([self._listener])

    async def _accept(self) -> None:
        loop, swept = asyncio.get_running_loop(), 0.0
        while True:
            while len(self.server_state.connections) + len(self._opening) >= self._places:
                if time.monotonic() - swept > IDLE_SECONDS / 4:
                    swept = self._close_idle()
                await asyncio.sleep(FULL_SECONDS)
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError as error:
                log.warning("A connection could not be accepted: %s", error)
                await asyncio.sleep(IDLE_SECONDS / 4)
                continue
            self._opening.add(task := asyncio.create_task(loop.connect_accepted_socket(self._protocol, connection)))
            task.add_done_callback(self._opening.discard)

    def _protocol(self) -> asyncio.Protocol:
        make: Any = self.config.http_protocol_class
        return make(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)

    def _close_idle(self) -> float:
        """Those that have asked for nothing lately, or never finish sending their request."""
        now, before, self._idle_since = time.monotonic(), self._idle_since, {}
        connections: set[Any] = self.server_state.connections
        for connection in list(connections):
            if (cycle := connection.cycle) is None or cycle.response_complete or cycle.more_body:
                seen, since = before.get(connection, (cycle, now))
                self._idle_since[connection] = cycle, (since := since if seen is cycle else now)
                if now - since > (UPLOAD_SECONDS if cycle and not cycle.response_complete else IDLE_SECONDS):
                    if cycle is None:  # Its client may be about to ask, and would take a bare close for a failure.
                        connection.transport.write(_NO_ROOM)
                    connection.transport.close()
        return now
