"""OpenEnv's protocol, against a stand-in. `tests/clients` has the real server."""

import asyncio
import json
import threading

import pytest
from websockets.sync.server import serve

from treadle import Action, EnvironmentBroken, Task
from treadle.environments.openenv import OpenEnvServer

TEXT, KIND = {"type": "string"}, {"type": "string", "const": "act", "default": "act"}
CALL = {"properties": {"type": KIND, "tool_name": TEXT, "arguments": {"type": "object"}}, "required": ["tool_name"]}


def step(schema, reply, answer=None):
    """The opening and the step of an episode. Unless it has an `answer`, the server echoes the action."""

    def session(socket):
        for message in map(json.loads, socket):
            echo = json.dumps({"type": "observation", "data": {"observation": {"got": message["data"]}}})
            socket.send(answer if answer and message["type"] == "step" else echo)

    def describe(connection, request):
        return connection.respond(200, json.dumps({"action": schema})) if request.path == "/schema" else None

    async def play(episode):
        try:
            return await episode.reset(), await episode.step(Action(reply, [], True))
        finally:
            await episode.close()

    with serve(session, "127.0.0.1", 0, process_request=describe) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = OpenEnvServer(f"http://127.0.0.1:{server.socket.getsockname()[1]}", {})
        return asyncio.run(play(environment(Task("Play."))))


def test_optional_fields_are_shown_and_sent():
    action = {"tool_name": "echo", "arguments": {"message": "hi"}}
    opening, result = step(CALL, json.dumps(action))
    assert '"arguments"' in opening[0]["content"] and json.loads(result.observation) == {"got": action}
    assert step(CALL, "echo")[1].counts == {"bad_actions": 1}


@pytest.mark.parametrize("field", [TEXT, {"anyOf": [TEXT, {"type": "null"}]}, {"$ref": "#/$defs/Move"}])
def test_a_lone_text_field_is_written_bare(field):
    schema = {"properties": {"metadata": {}, "type": KIND, "move": field}, "$defs": {"Move": TEXT | {"enum": ["up"]}}}
    assert json.loads(step(schema, "up")[1].observation) == {"got": {"move": "up"}}


def test_a_fault_of_the_server_is_no_observation():
    with pytest.raises(json.JSONDecodeError):
        step(CALL, '{"tool_name": "echo"}', answer="Bad gateway")
    lost = {"observation": {"error": {"error_type": "transport_error", "message": "No route"}}}
    with pytest.raises(EnvironmentBroken, match="No route"):
        step(CALL, '{"tool_name": "echo"}', answer=json.dumps({"type": "observation", "data": lost}))
