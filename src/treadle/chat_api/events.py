"""Server-sent events, as OpenAI's and Anthropic's clients read them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from treadle.chat_api.formats import Json
from treadle.chat_api.refusals import Disconnected
from treadle.chat_api.replies import while_connected
from treadle.errors import TreadleError

HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class EventStream(Response):
    """A streamed response. It sends nothing until the first chunk is ready, so a refusal keeps its status."""

    def __init__(self, chunks: AsyncGenerator[Json, None], *, named: bool = False) -> None:
        """`named` is Anthropic's way: each event is named by its type, and none marks the end."""
        super().__init__()
        self._chunks = chunks
        self._named = named

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(Disconnected):
            await while_connected(receive, self._send_all(send))

    async def _send_all(self, send: Send) -> None:
        async def event(data: Json) -> None:
            name = f"event: {data['type']}\n".encode() if self._named else b""
            body = name + b"data: " + to_json(data) + b"\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async with contextlib.aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
            await event(first)
            try:
                async for chunk in chunks:
                    await event(chunk)
                    await asyncio.sleep(0)  # Neither a full queue nor a quick socket yields to other requests.
            except TreadleError as error:
                await event({"type": "error", "error": {"message": str(error), "type": "server_error"}})
        await send({"type": "http.response.body", "body": b"" if self._named else b"data: [DONE]\n\n"})
