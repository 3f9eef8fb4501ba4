"""The tools of MCP servers. Each episode has sessions of its own, so that none sees what another did."""

import asyncio
from collections.abc import Mapping
from typing import Any

from treadle.environments.mcp_session import START_SECONDS, McpAddress, McpSession, innermost
from treadle.environments.tools import Tool
from treadle.errors import EnvironmentBroken, TreadleError, missing_extra
from treadle.rollout.config import EnvironmentConfig
from treadle.runtime.threads import LoopThread
from treadle.usercode.deadline import stop_clock


class McpServers:
    """The servers of one `[environment]`, with the tools that they listed at the start."""

    def __init__(self, config: EnvironmentConfig) -> None:
        try:
            import mcp  # noqa: F401
        except ModuleNotFoundError as error:
            raise missing_extra("environment.mcp", "environments") from error
        self.config = config
        self.loop = LoopThread("mcp", close_seconds=10)
        self.slots = asyncio.Semaphore(config.mcp_processes)
        """An episode takes one for all of its processes, so that two can never wait for each other."""
        self._shared: dict[McpAddress, McpSession] = {}
        try:
            addresses = [McpAddress(entry) for entry in config.mcp]
            self.listed = {address: self.loop.submit(self._list(address)).result() for address in addresses}
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.loop.close()

    def shares(self, address: McpAddress) -> bool:
        return address.is_command and self.config.mcp_shared

    async def shared_session(self, address: McpAddress) -> McpSession:
        """The session that all episodes share. A process that has died is started again."""
        old = self._shared.get(address)
        if old is None or old.lost:
            self._shared[address] = McpSession(address)
            if old:
                await old.close()
        return self._shared[address]

    async def _list(self, address: McpAddress) -> list[Any]:
        session = await self.shared_session(address) if self.shares(address) else McpSession(address)
        try:
            async with asyncio.timeout(START_SECONDS):
                return await session.list_tools()
        except EnvironmentBroken as error:
            raise TreadleError(str(error)) from error
        except Exception as error:
            raise TreadleError(f"The MCP server {address.name!r} cannot be used: {innermost(error)}") from error
        finally:
            if not self.shares(address):
                await session.close()


class McpEpisode:
    """One episode's tools. A session opens at the first call to its server."""

    def __init__(self, servers: McpServers) -> None:
        self._servers = servers
        self._has_slot = False
        self._called = False
        self._sessions: dict[McpAddress, McpSession] = {}
        self.tools = [_McpTool(self, address, tool) for address, tools in servers.listed.items() for tool in tools]

    async def call(self, address: McpAddress, name: str, arguments: Mapping[str, Any]) -> str:
        # The session times the call itself, since the wait for a process is not the model's doing.
        stop_clock()
        self._called = True
        return await self._servers.loop.run(self._call(address, name, arguments))

    def close(self) -> None:
        """The sessions end in the background."""
        if self._called:
            self._servers.loop.submit(self._close())

    async def _call(self, address: McpAddress, name: str, arguments: Mapping[str, Any]) -> str:
        session = await self._session(address)
        return await session.call(name, arguments, self._servers.config.limits.seconds)

    async def _session(self, address: McpAddress) -> McpSession:
        if self._servers.shares(address):
            return await self._servers.shared_session(address)
        if address.is_command and not self._has_slot:
            await self._servers.slots.acquire()
            self._has_slot = True
        if address not in self._sessions:
            self._sessions[address] = McpSession(address)
        return self._sessions[address]

    async def _close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions.values()))
        if self._has_slot:
            self._has_slot = False
            self._servers.slots.release()


class _McpTool(Tool):
    def __init__(self, episode: McpEpisode, address: McpAddress, listed: Any) -> None:
        self._episode = episode
        self._address = address
        self.name = listed.name
        function = {"name": listed.name, "description": listed.description or "", "parameters": listed.input_schema}
        self.schema = {"type": "function", "function": function}

    async def __call__(self, arguments: Mapping[str, Any]) -> str:
        return await self._episode.call(self._address, self.name, arguments)
