"""Offers a verifiers environment to Treadle over HTTP. Run it with the Python that has verifiers, which need not have
Treadle.

    python examples/verifiers_bridge.py rows env.toml --count 1000 > rows.jsonl
    python examples/verifiers_bridge.py serve env.toml --port 8300

`env.toml` holds verifiers' `env` settings, such as `taskset.id`. Unless it names another runtime, the environment's
harness runs as a process on this machine.
"""

import argparse
import asyncio
import json
import socket
import tomllib
from itertools import islice
from pathlib import Path

from aiohttp import web
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.types import SamplingConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


def write_rows(environment, count):
    for task in islice(environment.taskset, count):
        data = task.data.model_dump(mode="json")
        prompt = data.get("prompt") if isinstance(data.get("prompt"), str) else None
        print(json.dumps({"prompt": prompt or "(The environment writes the prompt.)", "verifiers_task": data}))


async def serve(environment, port):
    task_type = type(environment.taskset).task_type()

    async def run(request):
        asked = await request.json()
        task = task_type(task_type.data_type().model_validate(asked["task"]), environment.config.taskset.task)
        client = EvalClientConfig(base_url=asked["url"], api_key_var="TREADLE_UNUSED_KEY")
        (slot,) = environment.slots(task)
        episode = await environment.run_slot(
            slot, ModelContext(client=client, model="policy", sampling=SamplingConfig())
        )
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        if not episode.ok or len(episode.traces) != 1:
            return web.Response(status=502, text=errors[-1].message if errors else "An episode must have one agent.")
        return web.json_response({"reward": episode.traces[0].reward})

    async def health(request):
        return web.json_response({})

    app = web.Application(client_max_size=2**26)
    app.add_routes([web.post("/run", run), web.get("/health", health)])
    runner, listener = web.AppRunner(app, handler_cancellation=True), socket.create_server(("127.0.0.1", port))
    async with environment.serving():
        await runner.setup()
        await web.SockSite(runner, listener).start()
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        await asyncio.Future()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["rows", "serve"])
    parser.add_argument("config", type=Path)
    parser.add_argument("--count", type=int, help="the most rows to write")
    parser.add_argument("--port", type=int, default=8300)
    options = parser.parse_args()
    settings = tomllib.loads(options.config.read_text())
    # verifiers' own default is a sandbox in its makers' cloud.
    settings.setdefault("agent", {}).setdefault("runtime", {"type": "subprocess"})
    environment = load_environment(resolve_env_config(settings))
    if options.command == "rows":
        write_rows(environment, options.count)
    else:
        asyncio.run(serve(environment, options.port))


if __name__ == "__main__":
    main()
