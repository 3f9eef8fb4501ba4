import asyncio
import json
import socket
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import runs
import tiny
from scripted import Scripted

import treadle
from treadle import EnvironmentBroken, TreadleError
from treadle.environments.mcp_tools import McpEpisode, McpServers
from treadle.errors import ToolError
from treadle.inputs.loading import load_inputs
from treadle.rollout.config import EnvironmentConfig

SERVER = """
import os, sys
from mcp.server import MCPServer

server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def halve(number: int) -> int:
    "Halves a number."
    return os._exit(1) if number < 0 else number // 2

notes = []

@server.tool()
def note() -> int:
    "Counts its calls."
    notes.append(1)
    return len(notes)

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
            return asyncio.run(inputs.runner(Scripted(inputs.chat, replies)).play(inputs.tasks[0], "g", 0, 0))[0]

        episode = play(call("many"), call(8), "four")
        text = inputs.chat.decode(episode.tokens.tolist())
        assert "Halves a number." in text and "Error:" in text and "t:4<eot>" in text
        assert (episode.status, episode.reward) == ("completed", 0.5)
        broken = play(call(-1))
        assert broken.status == "failed" and "is gone" in broken.error


def test_a_server_that_does_not_start_is_named(run_config):
    with pytest.raises(TreadleError, match="MCP server 'no-such-program' cannot be used"):
        treadle.train(run_config, {"environment.mcp": ["no-such-program --api-key secret"]})


def ask(episode, name="note", **arguments):
    return asyncio.run(next(tool for tool in episode.tools if tool.name == name)(arguments))


@pytest.mark.parametrize("address", ["stdio"], indirect=True)
def test_each_episode_has_its_own_process_and_waits_for_a_slot(address):
    def processes():
        return [each for each in psutil.Process().children() if "a server.py" in " ".join(each.cmdline())]

    with closing(McpServers(EnvironmentConfig(mcp=[address], mcp_processes=1))) as servers:
        first, second = McpEpisode(servers), McpEpisode(servers)
        assert [ask(first), ask(first)] == ["1", "2"]
        waiting = servers.loop.submit(second.tools[1]({}))
        assert ask(first) == "3" and len(processes()) == 1 and not waiting.done()
        first.close()
        assert waiting.result() == "1" and len(processes()) == 1
    runs.wait_until(lambda: not processes())


@pytest.mark.parametrize("address", ["stdio"], indirect=True)
def test_a_shared_process_that_dies_is_started_again(address):
    with closing(McpServers(EnvironmentConfig(mcp=[address], mcp_shared=True))) as servers:
        assert [ask(McpEpisode(servers)) for _ in range(2)] == ["1", "2"]
        with pytest.raises(EnvironmentBroken, match="is gone"):
            ask(McpEpisode(servers), "halve", number=-1)
        assert ask(McpEpisode(servers)) == "1"


@pytest.fixture
def stateful(monkeypatch):
    """A server with sessions, each of which counts its calls. It answers the next calls with `faults`."""
    monkeypatch.setattr("treadle.environments.mcp_session.FIRST_WAIT", 0.001)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            method, session = request["method"], self.headers["Mcp-Session-Id"]
            server.keys.add(self.headers["Authorization"])
            if method == "initialize":
                server.opened += 1
                server.calls[session := str(server.opened)] = 0
                about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
                result = {"protocolVersion": "2025-06-18", **about}
            elif session not in server.calls:
                return self.send_error(404 if session else 400)
            elif "id" not in request:
                return self.send_error(202)
            elif method in server.hanging:
                return server.ended.wait()
            elif method == "tools/list":
                result = {"tools": [{"name": "note", "inputSchema": {"type": "object"}}]}
            elif server.faults:
                return self.send_error(server.faults.pop(0))
            else:
                server.calls[session] += 1
                result = {"content": [{"type": "text", "text": str(server.calls[session])}]}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Mcp-Session-Id", session)
            self.end_headers()
            return self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode())

        def do_GET(self):
            self.send_error(405)

        def do_DELETE(self):
            server.calls.pop(self.headers["Mcp-Session-Id"], None)
            self.send_error(204)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.faults, server.keys, server.opened = {}, [], set(), 0
        server.hanging, server.ended = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/mcp?key=secret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def test_sessions_are_apart_and_a_restart_fails_only_those_under_way(stateful):
    with closing(McpServers(EnvironmentConfig(mcp=[stateful.url]))) as servers:
        first, second, later = (McpEpisode(servers) for _ in range(3))
        assert [ask(first), ask(second), ask(first)] == ["1", "1", "2"]
        stateful.calls.clear()
        with pytest.raises(EnvironmentBroken, match="Session terminated") as fault:
            ask(first)
        assert ask(later) == "1" and "secret" not in str(fault.value)
        later.close()
        runs.wait_until(lambda: not stateful.calls)


def test_a_busy_proxy_is_waited_for_and_no_status_is_shown_to_the_model(stateful):
    with closing(McpServers(EnvironmentConfig(mcp=[stateful.url]))) as servers:
        stateful.faults += [429, 503]
        assert ask(McpEpisode(servers)) == "1"
        for faults in ([429] * 5, [503] * 5, [502], [401]):
            stateful.faults += faults
            with pytest.raises(EnvironmentBroken):
                ask(McpEpisode(servers))
            assert not stateful.faults


def test_a_slow_call_is_the_models_doing_unless_the_server_hangs(stateful, monkeypatch):
    with closing(McpServers(EnvironmentConfig(mcp=[stateful.url], limits={"seconds": 0.2}))) as servers:
        stateful.hanging += ["tools/call"]
        with pytest.raises(ToolError, match="took over"):
            ask(McpEpisode(servers))
        stateful.hanging += ["tools/list"]
        monkeypatch.setattr("treadle.environments.mcp_session.PROBE_SECONDS", 0.2)
        with pytest.raises(EnvironmentBroken, match="stopped answering"):
            ask(McpEpisode(servers))


def test_a_url_can_have_headers_whose_secret_is_not_stored(stateful, run_config, tmp_path, monkeypatch):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=2048)
    server = {"url": stateful.url, "headers": {"Authorization": "Bearer ${MCP_TOKEN}", "X-Team": "Jo's"}}
    changes = {"model": model, "environment.mcp": [server], "steps": 1}
    with pytest.raises(TreadleError, match="MCP_TOKEN, which is not set"):
        treadle.train(run_config, changes)
    monkeypatch.setenv("MCP_TOKEN", "not-to-be-stored")
    treadle.train(run_config, changes)
    run = treadle.train(run_config, changes | {"steps": 2})
    assert stateful.keys == {"Bearer not-to-be-stored"}
    assert not any(b"not-to-be-stored" in data for data in runs.contents(run.path).values())
