"""An OpenEnv server whose action is a call to an MCP tool."""

import socket

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


def shout(message: str) -> str:
    return message.upper()


class Echoing(MCPEnvironment):
    def __init__(self):
        super().__init__(FastMCP("echo", tools=[shout]))

    def reset(self, seed=None, episode_id=None):
        return Observation()

    def _step_impl(self, action, timeout_s=None):
        raise TypeError(action)

    @property
    def state(self):
        return State()


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
app = create_fastapi_app(Echoing, CallToolAction, CallToolObservation)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
