import asyncio
import json
import socket
import subprocess
import sys

import psutil
import pytest
import runs
import tiny
from scripted import Scripted

import treadle
from treadle import TreadleError
from treadle.run.inputs import load_inputs

SERVER = """
import os, sys
from mcp.server import MCPServer

server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def halve(number: int) -> int:
    "Halves a number."
    return os._exit(1) if number < 0 else number // 2

server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
"""


@pytest.fixture(params=["stdio", "http"])
def address(request, tmp_path):
    (script := tmp_path / "a server.py").write_text(SERVER)
    if request.param == "stdio":
        yield f"python '{script}'"
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, script, str(port)]) as server:
        runs.wait_until(lambda: any(c.status == "LISTEN" for c in psutil.Process(server.pid).net_connections()), server)
        yield f"http://127.0.0.1:{port}/mcp"
        server.kill()


def call(number):
    return f"<tool_call>{json.dumps({'name': 'halve', 'arguments': {'number': number}})}</tool_call>"


def test_a_servers_tools_are_offered_and_called_and_its_death_is_not_the_models_fault(run_config, address, tmp_path):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=2048)
    config = treadle.load_config(run_config, {"model": model, "environment.mcp": [address], "rollout.max_tokens": 100})
    with load_inputs(config) as inputs:

        def play(*replies):
            return asyncio.run(inputs.player(Scripted(inputs.chat, replies)).play(inputs.tasks[0], "g", 0, 0))[0]

        episode = play(call("many"), call(8), "four")
        text = inputs.chat.decode(episode.tokens.tolist())
        assert "Halves a number." in text and "Error:" in text and "t:4<eot>" in text
        assert (episode.status, episode.reward) == ("completed", 0.5)
        broken = play(call(-1))
        assert broken.status == "failed" and "is gone" in broken.error


def test_a_server_that_does_not_start_is_named(run_config):
    with pytest.raises(TreadleError, match="MCP server 'no-such-program' cannot be used"):
        treadle.train(run_config, {"environment.mcp": ["no-such-program"]})
