"""Keeps web pages out, and tells the server's own account from the machine's others."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.chat_api.replies import error_response
from treadle.runtime.loopback import is_foreign_origin, is_own_account, names_this_machine

ANY_KEY = "treadle.any_key"
"""In a request's scope: whether a key that was not issued will do."""
FORBIDDEN = 403
PROXY_HEADERS = ("x-forwarded-for", "forwarded")


class Callers:
    """The middleware that refuses other sites' pages, and notes whether the caller needs an issued key."""

    def __init__(self, app: ASGIApp, issued_only: bool) -> None:
        self._app = app
        self._issued_only = issued_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if refusal := self._refusal(headers):
            return await error_response(FORBIDDEN, refusal)(scope, receive, send)
        # A proxy speaks for somebody else, and uvicorn takes the client's address from its header.
        direct = scope.get("client") and not any(name in headers for name in PROXY_HEADERS)
        scope[ANY_KEY] = bool(not self._issued_only and direct and is_own_account(scope["client"], scope["server"]))
        return await self._app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host = headers.get("host", "")
        if is_foreign_origin(headers.get("origin"), host):
            return "This server does not answer other sites' pages."
        if not (self._issued_only or names_this_machine(host)):
            return "This server answers only as localhost or 127.0.0.1. Behind a proxy, set require_keys."
        return None
