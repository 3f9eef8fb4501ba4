"""What every route needs from a request: the service, the tenant, and a body of bounded size."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Coroutine
from typing import Annotated, Any, TypeVar

import zstandard
from fastapi import Depends, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.refusals import Disconnected, Refusal, TooLarge
from treadle.server.service import Service

T = TypeVar("T")


async def _service(request: Request) -> Service:
    return request.app.state.service


def tenant_of(scope: Scope) -> str:
    headers, state = Headers(scope=scope), scope["app"].state
    key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    return state.keys.tenant(key, issued_only=state.service.config.needs_issued_keys)


async def _tenant(request: Request) -> str:
    return tenant_of(request.scope)


TheService = Annotated[Service, Depends(_service)]
Tenant = Annotated[str, Depends(_tenant)]


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work if the client goes away. The request's body must have been read."""
    task, gone = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise Disconnected("The client went away.")
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


def error_response(status: int, message: str) -> JSONResponse:
    """In a shape that the Tinker and OpenAI clients both show to their users."""
    message = message.encode(errors="backslashreplace").decode()
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse(
        {"detail": message, "error": {"message": message, "type": kind}}, status, {"x-should-retry": "false"}
    )


class BoundedBody:
    """Reads and decompresses the body before any route does, and never holds more than `limit` bytes of either."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app, self._limit = app, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            return await self._app(scope, receive, send)
        try:
            tenant_of(scope)  # Somebody with no key must not make us inflate or parse anything.
            body = await self._read(receive)
            if body and (encoding := Headers(scope=scope).get("content-encoding", "identity")) != "identity":
                body = await asyncio.to_thread(self._decompress, body, encoding)
        except Refusal as refusal:
            return await error_response(refusal.status, str(refusal))(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    async def _read(self, receive: Receive) -> bytes:
        chunks, size, more = [], 0, True
        # An oversized body is read on, unkept and within reason: a client that is cut off sees no refusal, and retries.
        while more and size <= 8 * self._limit:
            message = await receive()
            more, size = message.get("more_body", False), size + len(message.get("body", b""))
            if size <= self._limit:
                chunks.append(message.get("body", b""))
        self._check(size)
        return b"".join(chunks)

    def _decompress(self, body: bytes, encoding: str) -> bytes:
        if encoding not in ("gzip", "zstd"):
            raise Refusal(f"The content encoding {encoding!r} is not supported. Use gzip or zstd.")
        source = io.BytesIO(body)
        try:
            reader = gzip.open(source) if encoding == "gzip" else zstandard.ZstdDecompressor().stream_reader(source)  # noqa: SIM115
            plain = reader.read(self._limit + 1)
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise Refusal(f"The body is not valid {encoding}: {error}") from error
        self._check(len(plain))
        return plain

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise TooLarge(f"The body is over {self._limit / 2**20:g} MiB, which is limits.body_mb.")
