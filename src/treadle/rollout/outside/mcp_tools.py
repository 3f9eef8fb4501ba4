"""The tools of an MCP server. One connection serves every episode."""

import asyncio
import json
import os
import shlex
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from treadle.errors import TreadleError, missing_extra
from treadle.rollout.tools import BadArguments, EnvironmentBroken, Tool, ToolError
from treadle.runtime.threads import LoopThread

START_SECONDS = 120.0


class McpServer:
    def __init__(self, address: str) -> None:
        """`address` is a URL, or a command line. There, `python` is the one that runs Treadle."""
        try:
            import mcp  # noqa: F401
        except ModuleNotFoundError as error:
            raise missing_extra("environment.mcp", "environments") from error
        self._address, self._loop = address, LoopThread("mcp", close_seconds=10)
        ready: Future[list[Tool]] = Future()
        self._loop.submit(self._hold(ready))
        try:
            self.tools = ready.result(START_SECONDS)
        except Exception as error:
            self.close()
            raise TreadleError(f"The MCP server {address!r} cannot be used: {_innermost(error)}") from error

    def close(self) -> None:
        self._loop.close()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED, INVALID_PARAMS

        try:
            result = await self._loop.run(self._client.call_tool(name, dict(arguments)))
        except Exception as error:
            if isinstance(error, MCPError) and error.code != CONNECTION_CLOSED:
                raise (BadArguments if error.code == INVALID_PARAMS else ToolError)(str(error)) from error
            raise EnvironmentBroken(f"the MCP server {self._address!r} is gone: {_innermost(error)}") from error
        parts = [_as_text(part) for part in result.content]
        text = "\n".join(parts) if parts or result.structured_content is None else json.dumps(result.structured_content)
        if result.is_error:
            raise ToolError(text)
        return text

    async def _hold(self, ready: "Future[list[Tool]]") -> None:
        """The client must be opened and closed by one task."""
        from mcp import Client, StdioServerParameters

        try:
            server: Any = self._address
            if not server.startswith(("http://", "https://")):
                program, *words = shlex.split(server)
                program = sys.executable if program == "python" else program
                server = StdioServerParameters(command=program, args=words, env=dict(os.environ))
            async with Client(server) as self._client:
                page = await self._client.list_tools()
                listed = [*page.tools]
                while page.next_cursor:
                    page = await self._client.list_tools(cursor=page.next_cursor)
                    listed += page.tools
                ready.set_result([_McpTool(self, each) for each in listed])
                await asyncio.Future()
        except Exception as error:
            if not ready.done():  # Later, each call says what is wrong.
                ready.set_exception(error)


class _McpTool(Tool):
    def __init__(self, server: McpServer, listed: Any) -> None:
        self._server, self.name = server, listed.name
        function = {"name": listed.name, "description": listed.description or "", "parameters": listed.input_schema}
        self.schema = {"type": "function", "function": function}

    async def __call__(self, arguments: Mapping[str, Any]) -> str:
        return await self._server.call(self.name, arguments)


def _as_text(part: Any) -> str:
    text = getattr(getattr(part, "resource", part), "text", None)
    return f"[{part.type}, which is not shown]" if text is None else text


def _innermost(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"
