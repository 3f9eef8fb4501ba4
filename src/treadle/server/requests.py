"""What every route needs from a request: the service, the tenant, and a body of bounded size."""

import asyncio
import gzip
import io
import zlib
from typing import Annotated

import zstandard
from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.chat_api.refusals import Refusal, TooLarge
from treadle.chat_api.replies import error_response
from treadle.server.service import Service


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
