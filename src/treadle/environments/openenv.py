"""Episodes on an OpenEnv server, each over a WebSocket of its own."""

import asyncio
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import httpx

from treadle.chat import as_messages
from treadle.chat.messages import joined
from treadle.errors import EnvironmentBroken, TreadleError, missing_extra
from treadle.rollout.environment import Action, Step
from treadle.types import Message, Task, derive_seed
from treadle.usercode.deadline import CALL_DEADLINE

FIRST_WAIT = 0.05
LONGEST_WAIT = 2.0
_FENCE = re.compile(r"\A```(?:json)?\s*|\s*```\Z")


class OpenEnvServer:
    """Makes environments. It reads the form of an action from the server at once."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        try:
            import websockets  # noqa: F401
        except ModuleNotFoundError as error:
            raise missing_extra("environment.openenv", "environments") from error
        self.url = url.rstrip("/")
        self.options = options
        try:
            schema = httpx.get(f"{self.url}/schema", timeout=60).raise_for_status().json()["action"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise TreadleError(f"environment.openenv: {url} is no OpenEnv server that answers: {error}") from error
        fields = {name: kind for name, kind in schema.get("properties", {}).items() if name != "metadata"}
        # A constant with a default, such as the `type` that tells actions apart, leaves the model nothing to say.
        free = [name for name, kind in fields.items() if not {"const", "default"} <= kind.keys()]
        self._field = free[0] if len(free) == 1 else None
        self._is_text = self._field is not None and _takes_text(fields[self._field], schema.get("$defs", {}))
        described = {"properties": fields} | {key: schema[key] for key in ("required", "$defs") if key in schema}
        self.hint = "" if self._field else f"Reply with one JSON object of this schema: {json.dumps(described)}"

    def __call__(self, task: Task) -> "OpenEnvEpisode":
        return OpenEnvEpisode(self, task)

    def action(self, reply: str) -> dict[str, Any]:
        """An action with one field is written as just its value. Raises ValueError."""
        value = reply.strip() if self._is_text else json.loads(_FENCE.sub("", reply.strip()))
        if self._field:
            return {self._field: value}
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
        return value


class OpenEnvEpisode:
    """One session on an OpenEnv server, as an environment."""

    def __init__(self, server: OpenEnvServer, task: Task) -> None:
        self._server = server
        self._task = task
        self._socket: Any = None

    async def reset(self) -> list[Message]:
        """The row's prompt, and then what the environment shows. Every episode of a row has one seed."""
        seed = derive_seed(str(self._task.prompt), self._task.row) % 2**31
        first = await self._start({"seed": seed, **self._server.options, **self._task.columns})
        *earlier, last = as_messages(self._task.prompt)
        shown = "\n\n".join(filter(None, [self._server.hint, _as_text(first["observation"])]))
        return [*earlier, last | {"content": joined(last["content"], shown, "\n\n")}]

    async def step(self, action: Action) -> Step:
        if not action.finished:
            return Step()
        try:
            fields = self._server.action(action.reply)
        except (ValueError, RecursionError) as error:
            return _bad_action(str(error))
        kind, data = await self._send("step", fields)
        if kind == "error" and data.get("code") == "VALIDATION_ERROR":
            return _bad_action(
                "; ".join(str(each.get("msg")) for each in data.get("errors", ())) or data.get("message")
            )
        if kind == "error":
            raise EnvironmentBroken(data.get("message"))
        fault = data["observation"].get("error")
        if isinstance(fault, dict) and fault.get("error_type") == "transport_error":  # Its own tool's server is down.
            raise EnvironmentBroken(fault.get("message"))
        observation = None if data.get("done") else _as_text(data["observation"]) or "(nothing)"
        return Step(reward=float(data.get("reward") or 0), observation=observation, counts={"bad_actions": 0})

    async def close(self) -> None:
        if self._socket:
            await self._socket.close()

    async def _start(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A server holds only so many sessions, by default one. Waiting for a turn stops the call's clock."""
        from websockets.asyncio.client import connect

        wait = FIRST_WAIT
        deadline = CALL_DEADLINE.get()
        while True:
            began = asyncio.get_running_loop().time()
            self._socket = await connect(
                f"ws{self._server.url.removeprefix('http')}/ws", max_size=2**26, ping_timeout=None
            )
            kind, data = await self._send("reset", arguments)
            if kind != "error":
                return data
            if data.get("code") != "CAPACITY_REACHED":
                raise EnvironmentBroken(data.get("message"))
            await self._socket.close()
            when = deadline.when() if deadline else None
            if deadline and when:
                deadline.reschedule(when + wait + asyncio.get_running_loop().time() - began)
            await asyncio.sleep(wait)
            wait = min(2 * wait, LONGEST_WAIT)

    async def _send(self, kind: str, data: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        from websockets import ConnectionClosed

        with contextlib.suppress(ConnectionClosed):  # A server that refuses has said why before it hung up.
            await self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
        reply = json.loads(await self._socket.recv())
        return reply["type"], reply["data"]


def _bad_action(faults: object) -> Step:
    return Step(observation=f"Error: that is no action: {faults}", counts={"bad_actions": 1})


def _takes_text(kind: dict[str, Any], definitions: dict[str, Any]) -> bool:
    """Whether a field's schema allows only a string, or a string and null."""
    kinds = [definitions.get(each.get("$ref", "").rpartition("/")[2], each) for each in kind.get("anyOf", [kind])]
    return [each.get("type") for each in kinds if each.get("type") != "null"] == ["string"]


def _as_text(observation: dict[str, Any]) -> str:
    shown = {name: value for name, value in observation.items() if name != "metadata" and value not in (None, "")}
    (only, *others) = shown.values() or [""]
    return only if isinstance(only, str) and not others else json.dumps(shown, ensure_ascii=False)
