"""Bounds what request bodies may cost: in memory, and in time on the event loop, which all tenants share."""

import asyncio
import gzip
import io
import time
import zlib
from collections import Counter

import zstandard
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.chat_api.refusals import Busy, Refusal, TooLarge
from treadle.chat_api.replies import error_response
from treadle.server.config import Limits
from treadle.server.requests import tenant_of

LARGE_BYTES = 2**17
REST = 3
"""After a large body has held the loop, its tenant's next waits this many times as long."""
BYTES_PER_CONTAINER = 24
"""Parsed, an empty list or object takes twenty times its bytes. So their number is limited too."""


class BoundedBody:
    """The middleware that reads and decompresses a body, within limits, before any route does."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app = app
        self._limit = int(limits.body_mb * 2**20)
        self._most_held = max(limits.queue_mb * 2**20, 2 * self._limit)
        self._held = Counter[str]()
        self._rested_at: dict[str, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            return await self._app(scope, receive, send)
        held: Counter[str] = Counter()
        try:
            try:
                tenant = tenant_of(scope)  # Somebody with no key must not make us inflate or parse anything.
                body = await self._body(Headers(scope=scope), receive, tenant, held)
            except Refusal as refusal:
                return await error_response(refusal.status, str(refusal), refusal.code)(scope, receive, send)
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                if unread and len(body) > LARGE_BYTES:
                    await self._take_turn(tenant)
                return unread.pop() if unread else await receive()

            return await self._app(scope, replay, send)
        finally:
            self._held -= held

    async def _body(self, headers: Headers, receive: Receive, tenant: str, held: Counter[str]) -> bytes:
        def hold(size: int) -> bool:
            """Counts the bytes against the tenant, if they fit."""
            if self._held[tenant] + size > self._most_held:
                return False
            self._held[tenant] += size
            held[tenant] += size
            return True

        chunks = []
        size = 0
        more = True
        fits = True
        # An oversized body is read on, unkept and within reason: a client that is cut off sees no refusal, and retries.
        while more and size <= 8 * self._limit:
            message = await receive()
            more = message.get("more_body", False)
            chunk = message.get("body", b"")
            size += len(chunk)
            if size <= self._limit and fits:
                fits = hold(len(chunk))
                if fits:
                    chunks.append(chunk)
        self._check(size)
        body = b"".join(chunks)
        encoding = headers.get("content-encoding", "identity")
        if body and fits and encoding != "identity":
            body = await asyncio.to_thread(self._decompress, body, encoding)
            fits = hold(len(body))
        if not fits:
            raise Busy(f"This key's open requests hold over {self._most_held / 2**20:g} MiB (limits.queue_mb).")
        if (
            len(body) > LARGE_BYTES
            and body[:LARGE_BYTES].lstrip()[:1] in b"[{"
            and "proto" not in headers.get("content-type", "")
        ):
            await asyncio.to_thread(self._check_containers, body)
        return body

    async def _take_turn(self, tenant: str) -> None:
        """Waits until the tenant has rested from its last large body.

        The route parses the body before it next yields, so the time until then is what the body has cost.
        """
        while (wait := self._rested_at.get(tenant, 0.0) - time.monotonic()) > 0:
            await asyncio.sleep(min(wait, 0.05))
        began = time.thread_time()
        self._rested_at[tenant] = float("inf")

        def rest() -> None:
            seconds = REST * (time.thread_time() - began)
            self._rested_at[tenant] = time.monotonic() + seconds

        asyncio.get_running_loop().call_soon(rest)

    def _check_containers(self, body: bytes) -> None:
        most = max(self._limit // BYTES_PER_CONTAINER, LARGE_BYTES)
        if body.count(b"[") + 3 * body.count(b"{") > most:
            raise TooLarge(f"The body has over {most} lists or {most // 3} objects. That follows limits.body_mb.")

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
