"""The middleware that limits each key's open requests, so that one tenant cannot take every connection."""

from collections import Counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.chat_api.refusals import Busy, Refusal
from treadle.chat_api.replies import error_response
from treadle.server.requests import tenant_of


class FairShare:
    """Lets a tenant have as many requests open as there are places still free, so some are always left for another."""

    def __init__(self, app: ASGIApp, places: int) -> None:
        self._app = app
        self._places = places
        self._open: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            tenant = tenant_of(scope) if scope["type"] == "http" else None
        except Refusal:  # Its route refuses it, or needs no key.
            tenant = None
        if tenant is None:
            return await self._app(scope, receive, send)
        if self._open[tenant] >= self._places - self._open.total():
            reason = f"This key has {self._open[tenant]} requests open. Try again."
            reply = error_response(Busy.status, reason, Busy.code)
            reply.headers["connection"] = "close"
            await _discard_body(receive)  # A client that is cut off while it sends sees no answer.
            return await reply(scope, receive, send)
        self._open[tenant] += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._open -= Counter([tenant])


async def _discard_body(receive: Receive) -> None:
    message: Message = await receive()
    while message.get("more_body"):
        message = await receive()
