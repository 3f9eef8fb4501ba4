"""Server-sent events, as OpenAI's clients read them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.openai_api.formats import Json
from treadle.server.refusals import Disconnected
from treadle.server.requests import while_connected

HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class EventStream(Response):
    """Sends nothing until the first chunk is ready, so that a refusal still has its HTTP status."""

    def __init__(self, chunks: AsyncGenerator[Json, None]) -> None:
        super().__init__()
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(Disconnected):
            await while_connected(receive, self._send_all(send))

    async def _send_all(self, send: Send) -> None:
        async def event(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

        async with contextlib.aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
            await event(to_json(first))
            try:
                async for chunk in chunks:
                    await event(to_json(chunk))
                    await asyncio.sleep(0)  # Neither a full queue nor a quick socket yields to other requests.
            except TreadleError as error:
                await event(to_json({"error": {"message": str(error), "type": "server_error"}}))
        await event(b"[DONE]", more=False)
