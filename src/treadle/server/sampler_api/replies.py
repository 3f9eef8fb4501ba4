"""Replies that cost little to write, and work that ends when nobody is waiting for it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive

from treadle.server.refusals import Refusal

T = TypeVar("T")


class Disconnected(Refusal):
    """Nobody will read this one."""


def json_reply(content: object) -> Response:
    """Spares FastAPI's walk over every token id."""
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancels `work` if the client goes. The body must have been read, so that the only message left says so."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Disconnected("The client has disconnected.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
