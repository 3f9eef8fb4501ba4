"""One session with an MCP server: a process of its own, or a connection to a URL."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from treadle.environments.tools import BadArguments, too_slow
from treadle.errors import EnvironmentBroken, ToolError, TreadleError
from treadle.rollout.config import McpUrl

START_SECONDS = 120.0
PROBE_SECONDS = 10.0
RETRIES = 4
FIRST_WAIT = 0.5
LONGEST_WAIT = 20.0
BUSY = (429, 503)
"""After these, a request has not been acted on, so it is safe to send it again."""
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class McpAddress:
    """Where a server is. In a command line, `python` is the one that runs Treadle."""

    def __init__(self, entry: str | McpUrl) -> None:
        import httpx2

        text, headers = (entry, {}) if isinstance(entry, str) else (entry.url, entry.headers)
        self.is_command = not text.startswith(("http://", "https://"))
        self._text = text
        self._headers = {name: _header_value(name, value) for name, value in headers.items()}
        self._tls = None if self.is_command else httpx2.create_ssl_context()  # Too slow to make for each episode.
        # Errors are stored with the run, and a key may be anywhere else in the address.
        if self.is_command:
            self.name = " ".join(itertools.takewhile(lambda word: word[0] != "-" and ":" not in word, text.split()[:2]))
        else:
            self.name = urlsplit(text).netloc.rpartition("@")[2]

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Any]:
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        if self.is_command:
            program, *words = shlex.split(self._text)
            program = sys.executable if program == "python" else program
            async with Client(StdioServerParameters(command=program, args=words, env=dict(os.environ))) as client:
                yield client
        else:
            async with self._http() as http, Client(streamable_http_client(self._text, http_client=http)) as client:
                yield client

    def _http(self) -> Any:
        import httpx2

        class Patient(httpx2.AsyncClient):
            async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
                for attempt in range(RETRIES if request.method == "POST" else 0):
                    wait = FIRST_WAIT * 2**attempt
                    with contextlib.suppress(httpx2.ConnectError):  # The server may be restarting.
                        response = await super().send(request, **options)
                        if response.status_code not in BUSY:
                            return response
                        await response.aclose()
                        asked = response.headers.get("Retry-After", "")
                        wait = max(wait, int(asked)) if asked.isdecimal() else wait
                    await asyncio.sleep(min(wait, LONGEST_WAIT))
                return await super().send(request, **options)

        # A client for each session, since cookies are state too. Calls have a time limit of their own.
        return Patient(headers=self._headers, verify=self._tls or True, timeout=httpx2.Timeout(30, read=None))


class McpSession:
    """A session with one server. It connects when it is made, and is used on that event loop."""

    def __init__(self, address: McpAddress) -> None:
        self._address = address
        self._closing = asyncio.Event()
        self._client: Any = None
        self._fault = ""
        self._settled = asyncio.Event()
        self._holder = asyncio.create_task(self._hold())
        self.lost = False
        """Whether it will never answer again."""

    async def list_tools(self) -> list[Any]:
        client = await self._connected()
        page = await client.list_tools()
        listed = [*page.tools]
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        return listed

    async def call(self, name: str, arguments: Mapping[str, Any], seconds: float) -> str:
        """Calls a tool. Only what it says, and a complaint about its arguments, are for the model to read."""
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED, INVALID_PARAMS

        client = await self._connected()
        try:
            async with asyncio.timeout(seconds):
                result = await client.call_tool(name, dict(arguments))
        except TimeoutError:
            await self._check_alive()
            raise too_slow(name, seconds) from None
        except Exception as error:
            code = error.code if isinstance(error, MCPError) else CONNECTION_CLOSED
            if code == INVALID_PARAMS:
                raise BadArguments(str(error)) from error
            if code == CONNECTION_CLOSED:
                self.lost = True
            raise self._broken("is gone" if self.lost else "failed", innermost(error)) from error
        parts = [_as_text(part) for part in result.content]
        text = "\n".join(parts) if parts or result.structured_content is None else json.dumps(result.structured_content)
        if result.is_error:
            raise ToolError(text)
        return text

    async def close(self) -> None:
        self._closing.set()
        if not self._settled.is_set():
            self._holder.cancel()
        await asyncio.wait([self._holder])

    async def _hold(self) -> None:
        """The client must be opened and closed by one task."""
        try:
            async with asyncio.timeout(START_SECONDS) as start, self._address.connect() as self._client:
                start.reschedule(None)
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._fault = innermost(error)
        finally:
            self.lost = True
            self._settled.set()

    async def _connected(self) -> Any:
        await self._settled.wait()
        if self.lost:
            raise self._broken("cannot be used", self._fault or "its session has ended")
        return self._client

    async def _check_alive(self) -> None:
        """A slow call is the model's doing only if the server answers something else."""
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                await self._client.session.list_tools()  # The client's own method may answer from its cache.
        except Exception as error:
            self.lost = True
            raise self._broken("has stopped answering", innermost(error)) from error

    def _broken(self, what: str, cause: str) -> EnvironmentBroken:
        return EnvironmentBroken(f"The MCP server {self._address.name!r} {what}: {cause}")


def innermost(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"


def _header_value(name: str, template: str) -> str:
    for variable in _VARIABLE.findall(template):
        if not os.environ.get(variable):
            raise TreadleError(f"environment.mcp: the header {name} needs the variable {variable}, which is not set.")
    value = _VARIABLE.sub(lambda found: os.environ[found[1]], template).strip()
    if not (value.isascii() and value.isprintable()):
        raise TreadleError(f"environment.mcp: the header {name} must be one line of ASCII text.")
    return value


def _as_text(part: Any) -> str:
    text = getattr(getattr(part, "resource", part), "text", None)
    return f"[{part.type}, which is not shown]" if text is None else text
